"""Executors: the places where a simulation's client tasks are carried out.

With the same number of threads for each client, all of them give the same bits.
"""
