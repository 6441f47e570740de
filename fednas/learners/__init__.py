"""Learners: the client side of each federated method, written as one LightningModule a method.

`supervised.py` has the base class, which is FedAvg's client. Start reading there.
"""
