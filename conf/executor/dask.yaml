name: dask
_target_: fednas.federation.executors.dask.Dask
workers: null # a local cluster's size; with an address, how many workers to wait for
address: null # a scheduler, such as tcp://127.0.0.1:8786; null starts a local cluster
device: null # the workers' device if it differs from this process's, such as cuda from a login node
