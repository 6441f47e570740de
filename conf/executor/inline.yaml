name: inline
_target_: fednas.federation.executors.inline.Inline
workers: null
