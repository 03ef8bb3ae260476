"""A page of `gradpipe report`, read back with an HTML parser."""

import re
from html.parser import HTMLParser

from harness import gradpipe


class Element:
    def __init__(self, tag, attributes=()):
        self.tag, self.attributes, self.children = tag, dict(attributes), []

    def all(self, tag=None, kind=None):
        found = []
        for child in self.children:
            if isinstance(child, Element):
                if tag in (None, child.tag) and kind in (None, *child.attributes.get("class", "").split()):
                    found.append(child)
                found += child.all(tag, kind)
        return found

    def text(self):
        return "".join(child if isinstance(child, str) else child.text() for child in self.children)

    def rows(self):
        return [[cell.text() for cell in row.all("td")] for row in self.all("tr")[1:]]

    def values(self):
        """Of a chart: a line's name to the steps of each bucket to its mean, and its extremes if they differ."""
        return {
            key.text(): {steps: rest for steps, *rest in (each.split("|") for each in values.split(";"))}
            for key in self.all(kind="key")
            for values in [key.attributes["data-values"]]
        }

    def marks(self):
        return [title.text() for lane in self.all(kind="lane") for title in lane.all("title")]


class Page(HTMLParser):
    """Every element must be closed in order, but for cells and those that have no content."""

    def __init__(self, folder, *others):
        super().__init__()
        path = folder / ("comparison.html" if others else "report.html")
        assert gradpipe("report", folder, *others, cwd=folder).stdout.endswith(f"{path.name}\n")
        self.source = path.read_bytes().decode()
        self.root = Element("")
        self.open = [self.root]
        self.feed(self.source)
        assert self.open == [self.root] and not re.search(r"\b(nan|inf)\b", self.source)
        self.named = {each.attributes["id"]: each for each in self.root.all() if "id" in each.attributes}

    def __getitem__(self, name):
        return self.named[name]

    def handle_starttag(self, tag, attributes):
        if tag in ("td", "th") and self.open[-1].tag in ("td", "th"):
            self.open.pop()
        element = Element(tag, attributes)
        self.open[-1].children.append(element)
        if tag not in ("meta", "link"):
            self.open.append(element)

    def handle_endtag(self, tag):
        if tag == "tr" and self.open[-1].tag in ("td", "th"):
            self.open.pop()
        assert self.open.pop().tag == tag

    def handle_data(self, data):
        self.open[-1].children.append(data)

    def summary(self):
        return {tile.all("dt")[0].text(): tile.all("b")[0].text() for tile in self["summary"].all("div")}
