"""The calibrated rules, one file each. A file's name is the rule's name, and it has:

ORDER                   rules are tried in this order, and the first that holds is recorded
SUMMARY                 the rule in one sentence, for a report
holds(state, machine)   whether it convicts; the simulator compiles this
explain(verdict)        why it did, as a sentence and its figures
"""
