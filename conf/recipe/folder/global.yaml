# @package _global_
# One's own data is often unbalanced, and plain accuracy would then reward ignoring a rare class.
select: balanced_accuracy
# A small site takes only a few steps a round, and BN's running statistics need dozens.
rounds: 30
batch_size: 16
eval_every: 3
retrain: { rounds: 60 }
