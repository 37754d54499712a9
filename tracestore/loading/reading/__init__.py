"""Reading batches from a store. An order makes a plan, and the executor reads any plan."""
