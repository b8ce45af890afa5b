"""Turns the user's files into examples, examples into tokens, and tokens into batches.

formats/            a file to records: rows of named cells
columns.py          which column is the question and which the answer
examples.py         a record to an example: a conversation or a text
chat_format.py      a conversation to the model's own prompt and reply
tokenise.py         an example to samples: token ids with a loss mask
store.py            the samples on disk, which prepare.py builds once and caches
earlier.py          the run that this one continues, whose examples replay.py chooses from
twins.py, facts.py  which examples are near-twins, and which state a fact
split.py            which examples are held out
order.py            the samples of each update
packing.py          an update's samples to passes and micro-batches
"""
