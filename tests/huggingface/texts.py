"""Short passages on unrelated topics, and batches of documents made from them."""

PASSAGES = """\
Bread rises because yeast turns sugar into gas. A long cold rest gives the dough a sour taste and a crust.
The moon raises two tides on most coasts each day. They are highest when the sun pulls along the same line.
A compiler translates source code into machine instructions. It reports type errors before the program runs.
Honeybees dance to show where flowers grow. The angle of the dance gives the direction from the hive.
The central bank raised interest rates to slow inflation. Mortgages became dearer and house sales fell.
A violin has four strings tuned in fifths. The player draws a horsehair bow across them to make a steady tone.
Glaciers carve wide valleys as they creep downhill. When the ice melts it leaves ridges of gravel behind.
The goalkeeper saved a penalty in the last minute. Her team won the cup and the crowd ran onto the pitch.
Vaccines teach the immune system to recognise a virus. Antibodies then stop an infection before it spreads.
Roman engineers built aqueducts to bring water to their cities. Some of the stone arches still stand.
The night train leaves the station at half past nine. Passengers in the sleeping car are served breakfast.
Tomatoes need warm soil and plenty of sunlight. Gardeners pinch off side shoots to get larger fruit.
A black hole forms when a heavy star collapses. Not even light escapes from inside its horizon.
The jury found the defendant guilty of fraud. His lawyer said that she would appeal against the sentence.
Wool is washed, combed and spun into yarn. Knitters like it because it stays warm even when it is wet.
In chess the knight is the only piece that jumps. It is strongest near the centre of the board.
Solar panels turn daylight into electric current. A battery stores the surplus for use after dark.
Whales sing to each other across hundreds of miles of ocean. The noise of ships can drown their calls.
The painter mixed her colours with linseed oil. She built up the portrait in thin layers over several weeks.
A prime number has no divisors but one and itself. Euclid proved that the list of primes never ends.
Coffee beans are roasted until they crack. A fine grind and high pressure make a strong espresso.
The volcano erupted after a week of small earthquakes. Ash closed the airport and covered the villages.
Children learn to read by matching letters to sounds. Stories at bedtime widen their vocabulary.
To mend a bicycle puncture, first take off the wheel. Find the hole in the tube and glue a patch over it.
Voters queued for hours at the polling stations. No party won a majority, so coalition talks have begun.
Camels can cross the desert for days without drinking. Their humps hold fat rather than water.
The carpenter joined the oak boards without nails. He sanded the table smooth and rubbed it with wax.
A cold front will bring heavy rain tomorrow. Forecasters expect gales on the hills and frost at the weekend.
Good sleep helps the brain to keep new memories. Bright screens in the evening make it harder to drop off.
The detective novel opens with a body in a locked library. Every guest at the manor has something to hide.
Iron rusts when it meets oxygen and moisture. A coat of zinc protects steel bridges for decades.
The climbers left their tent before dawn. They reached the summit at noon, roped together on the icy ridge.
""".splitlines()


def documents_and_queries(tokenizer, length, batch):
    """Documents that fill from all of `length` tokens down to a third, and for each a query that it answers.

    The passages are dealt out among the documents, which repeat theirs as often as they need.
    """
    documents, queries = [], []
    for index in range(batch):
        own = PASSAGES[index::batch]
        tokens = tokenizer(" ".join(own), add_special_tokens=False)["input_ids"]
        size = length - 2 - (2 * length // 3) * index // max(batch - 1, 1)
        documents.append(tokenizer.decode((tokens * (size // len(tokens) + 1))[:size]))
        queries.append(" ".join(passage.split(". ")[0] for passage in own))
    return documents, queries
