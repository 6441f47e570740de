# Three kinds of search on digits, under one budget and with both guards against a drift to skip connections.
rounds: 10
alpha_lr: 0.01
eval_every: 2
search: { warmup_rounds: 2, max_identities: 2, max_parameters: 12000 }

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      search: dense,partial,sampled
      seed: 0,1,2
