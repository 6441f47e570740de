name: auto
_target_: fednas.federation.executors.auto.Auto
workers: null # as many as the cores, the GPUs and the memory allow, once they would help
