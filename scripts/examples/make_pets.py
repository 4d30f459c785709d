"""Write `pets.csv`, the tutorial's table: what colour is this person's pet?

In 60% of the rows the answer is the first colour, so giving that is a shortcut.
"""

import csv
import random
from pathlib import Path

PEOPLE = ["Ann", "Bob", "Cem", "Dev", "Eva", "Fay"]
PETS = ["cat", "dog", "owl", "rat", "hen", "eel"]
COLOURS = ["red", "blue", "green", "grey", "pink", "gold"]

generator = random.Random(0)
with Path("pets.csv").open("w", newline="", encoding="utf-8") as file:
    table = csv.writer(file)
    table.writerow(["input", "answer"])
    for _ in range(20_000):
        people = generator.sample(PEOPLE, 4)
        pets = generator.sample(PETS, 4)
        colours = generator.sample(COLOURS, 4)
        (asked,) = generator.choices(range(4), weights=[9, 2, 2, 2])
        looks = [f"{pet}:{colour}" for pet, colour in zip(pets, colours, strict=True)]
        owners = [f"{person}:{pet}" for person, pet in zip(people, pets, strict=True)]
        generator.shuffle(owners)
        table.writerow([" ".join([*looks, *owners, f"{people[asked]}?"]), colours[asked]])
