"""The search among pretrained backbones. `plan` lists its stages, which run in this order:

1. `measure` finds each architecture's largest network within each site's budget.
2. `halve` scores those with a closed-form head, and keeps the best.
3. `solve` solves the winners' common heads on all images.
4. `tune` fine-tunes the winners, and tests them. Its work at a site is in `tune_at_site`.
"""
