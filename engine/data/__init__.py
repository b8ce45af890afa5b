"""Turns the user's files into examples, examples into tokens, and tokens into batches.

sources.py          a source to its files, which folders.py chooses and archives.py unpacks
formats/            a file to records: rows of named cells
chats/              an export of chat history to records, each a conversation
nested.py           a record that holds many examples to several records
columns.py          which column is the question and which the answer, as a mapping.py describes it
examples.py         a record to an example, with exchanges.py, turns.py, quiz.py and templated.py
rows.py             whether an example is learned, tested on or left out, and private.py's masking
fields.py           the rule that a row's values are learned or named, in ledger.py's account
report.py           what became of all the rows, with labels.py's cautions
preview.py          the first examples, and pages of them all
chat_format.py      a conversation to the model's own prompt and reply
tokenise.py         an example to samples: token ids with a loss mask
store.py            the samples on disk, which prepare.py builds once and caches
library.py          the documents among some sources, which passages.py splits at their headings
written.py          questions that a model wrote from passages, whose part in a run written_samples.py decides
earlier.py          the run that this one continues, whose examples replay.py chooses from
twins.py, facts.py  which examples are near-twins, and which state a fact
split.py            which examples are held out
order.py            the samples of each update
packing.py          an update's samples to passes and micro-batches
"""
