name: processes
_target_: fednas.federation.executors.processes.Processes
workers: null # null is one for each core, or for each GPU
