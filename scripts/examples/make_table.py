"""Write `most.csv`, a table to try `jaxattn run` on: which letter does a word hold most often?"""

import csv
import random
from collections import Counter
from pathlib import Path

generator, rows = random.Random(0), {}
while len(rows) < 5000:
    word = "".join(generator.choices("abcde", k=generator.randint(5, 9)))
    (letter, most), *others = Counter(word).most_common()
    if all(count < most for _, count in others):
        rows[word] = letter

with Path("most.csv").open("w", newline="", encoding="utf-8") as file:
    csv.writer(file).writerows([("input", "answer"), *rows.items()])
