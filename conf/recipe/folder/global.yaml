# @package _global_
# One's own data is often unbalanced, and plain accuracy would then reward ignoring a rare class.
select: balanced_accuracy
