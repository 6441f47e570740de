name: auto
_target_: fednas.federation.executors.auto.Auto
workers: null # null starts as many as the cores, GPUs and memory allow, if that speeds the run up
