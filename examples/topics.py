"""A topic hierarchy of documents: `python topics.py [TEXTS.csv]`.

The file has the column text. Without one, the texts are made up.
"""

import sqlite3
import sys

import numpy as np
import pandas as pd

import shoal

WORDS = {
    "card bank": ["lost stolen block", "pin code machine", "arrive post week"],
    "transfer money": ["fee charge rate", "pending slow days", "abroad euro exchange"],
    "account app": ["password login reset", "close delete leave"],
}

if sys.argv[1:]:
    texts = pd.read_csv(sys.argv[1])
else:
    rng = np.random.default_rng(0)
    topics = [f"{own} {own} {area} my the please" for area in WORDS for own in WORDS[area]]
    texts = pd.DataFrame({"text": [" ".join(rng.choice(t.split(), 9)) for t in topics * 120]})
texts.to_sql("texts", sqlite3.connect("topics.db"), if_exists="replace", index=False)

tree = shoal.connect("topics.db").cluster(
    "texts", "linkage", linkage="average", exact=True, k=3, text="text", idf=True, name="topics"
)
for count in (3, 8) if len(texts) < 1000 else (12, 60):
    print(f"{count} topics, of which the largest are:")
    for profile in tree.cut(k=count).profiles(8):
        print(f"{profile['size']:6}", *(each["value"] for each in profile["findings"][:4]))
print("See", tree.report("topics.html"))
