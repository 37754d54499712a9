"""Inspects a sample of a dataset, and decides the layout of a network for it.

The result is a `Blueprint`. `network/blueprint.py` defines its terms *axis* and *place*, and
`network/addresses.py` defines *stem* and *counter*.
"""
