# @package _global_
# Users' own data is often unbalanced, and plain accuracy would then reward ignoring a rare class.
select: balanced_accuracy
# A small site takes only a few steps a round, and batch norm's running statistics need dozens.
rounds: 30
batch_size: 16
eval_every: 3
retrain: { rounds: 60 }
