"""`--rescue`: writes the state of the last finished step from a process that is stuck, or says why not.

`steps` follows the optimizers while the job is healthy. On a request, `state` checks and gathers what they train.
"""
