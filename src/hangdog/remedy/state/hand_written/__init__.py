"""Resumes a hand-written loop exactly, with the variables and the loops of the job's own frames.

A step begins at a *mark* (`marks`). A capture there has the job's variables and how far each loop around it has got
(`variables`). A new attempt runs the job's own code from its call of `resume` to the mark, and each loop on the way is
set to the saved turn as it is entered (`way_back`). What that code does to the training is undone at the mark, where
all that was saved is restored once more, and what it writes to the job's files is dropped (`job_logs`).
"""
