"""`tracestore report`: one self-contained page about a dataset."""
