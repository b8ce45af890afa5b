"""Has a writer model make questions and answers from the user's documents. docs/documents.md describes it for users.

writers.py     who can write, and which of them is the best at hand
prompts.py     what a writer is asked to do
requests.py    a passage to requests, and a reply to drafts
support.py     which drafts are kept
derived.py     the pairs that are made by rule from those
workbook.py    which requests are done, and the pairs that their replies make
forecast.py    how long the rest will take
tasks.py       asking the writer, in a process of its own
"""
