"""The entries that a question about a site is answered from, and their search index.

A link is its label, followed by the number of its entry: `textwrap.wrap [#12]`.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property

import tantivy
from msgspec import Struct
from tantivy import Occur, Query

PARTS = "Parts: "
PART_OF = "Part of: "
LINK = re.compile(r" \[#(\d+)\]")
MAX_QUERY_WORDS = 300
TITLE_WEIGHT = 2
"""How many times a title's words count."""

_SENTENCE_END = re.compile(r"\n|(?<=[.!?])(?<!\b[ei]\.[ge]\.)(?<!\bvs\.)(?<!\.\.) +(?!\[#)")


class LibraryEntry(Struct, frozen=True, array_like=True, gc=False):
    title: str
    summary: str
    text: str


class Library:
    def __init__(self, entries: Sequence[LibraryEntry]) -> None:
        self.entries = entries
        self._schema = (
            tantivy.SchemaBuilder()
            .add_text_field("words", tokenizer_name="whitespace")
            .add_unsigned_field("number", stored=True)
            .build()
        )

    def titled(self, title: str) -> int | None:
        return self._by_title.get(normal(title))

    def search(self, query: str, limit: int) -> list[int]:
        """Rank by BM25, but put an exact title match first. No query word is an operator."""
        words = words_of(query)[:MAX_QUERY_WORDS]
        terms = [(Occur.Should, Query.term_query(self._schema, "words", word)) for word in words]
        hits = self.searcher.search(Query.boolean_query(terms), limit, count=False).hits
        found = [self.titled(query), *(self.searcher.doc(at)["number"][0] for _, at in hits)]
        return [each for each in dict.fromkeys(found) if each is not None][:limit]

    def count(self, phrase: str) -> int:
        """The number of entries that contain the phrase."""
        if not (words := words_of(phrase)):
            return 0
        query = (
            Query.phrase_query(self._schema, "words", list(words))
            if len(words) > 1
            else Query.term_query(self._schema, "words", words[0])
        )
        return int(self.searcher.search(query, 1).count)  # type: ignore[attr-defined]

    @cached_property
    def searcher(self) -> tantivy.Searcher:
        index = tantivy.Index(self._schema)
        writer = index.writer(heap_size=1_000_000_000, num_threads=1)  # so that ties keep an order
        for number, entry in enumerate(self.entries):
            text = " ".join([*[entry.title] * TITLE_WEIGHT, plain(own_text(entry.text))])
            document = tantivy.Document(words=" ".join(words_of(text)))
            document.add_unsigned("number", number)
            writer.add_document(document)
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        return index.searcher()

    @cached_property
    def _by_title(self) -> dict[str, int]:
        return {normal(entry.title): n for n, entry in reversed(list(enumerate(self.entries)))}


def link(label: str, number: int) -> str:
    return f"{label} [#{number}]"


def plain(text: str) -> str:
    return LINK.sub("", text)


def targets(text: str) -> list[int]:
    return list(dict.fromkeys(map(int, LINK.findall(text))))


def own_text(text: str) -> str:
    """An entry's text without its trailing "Parts" and "Part of" navigation lines."""
    for label in (PART_OF, PARTS):
        rest, _, last = text.rpartition("\n")
        text = rest if last.startswith(label) else text
    return text


def sentences(text: str) -> list[str]:
    return list(filter(None, _SENTENCE_END.split(text)))


def passages_with(phrase: str, text: str) -> list[str]:
    """Each sentence that contains the phrase, joined to the next one in its paragraph."""
    wanted = phrase.lower()
    paragraphs = (sentences(line) for line in text.split("\n") if wanted in plain(line).lower())
    return [
        " ".join(each[place : place + 2])
        for each in paragraphs
        for place, sentence in enumerate(each)
        if wanted in plain(sentence).lower()
    ]


def words_of(text: str) -> list[str]:
    """Split into words. In Chinese and Japanese, which have no spaces, each character is one."""
    return re.findall(r"[^\W\u3040-\u9fff]+|[\u3040-\u9fff]", text.lower())


def normal(name: str) -> str:
    """Normalize a name, so that case, spacing, quotes and a trailing "()" do not matter."""
    name = " ".join(unicodedata.normalize("NFKC", plain(name)).casefold().split())
    return name.replace("\u2019", "'").strip("\"'`“”*. ").removesuffix("()")
