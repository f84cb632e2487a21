"""GenEval and DPG-Bench: their folder layouts, their rules and their judges."""
