"""The labelling server inside the test's process, with the requests that its page makes."""

import csv
import io
from contextlib import ExitStack
from pathlib import Path

from fewshot_gp.data.own.label_table import read_label_rows
from fewshot_gp.labelling.command import open_session
from fewshot_gp.labelling.folder import Folder
from fewshot_gp.labelling.server import build_app

SECRET = "0123456789abcdef"


class Server:
    """Photos are named by their path inside the pile, such as `red/0.png`."""

    def __init__(self, root, clip_name, file="labels.csv"):
        self.root = Path(root)
        self.file = Path(file)
        self.settings = {"encoders": clip_name, "templates": ["a centered satellite photo of {}."]}
        self._stack = ExitStack()

    def start(self, *classes):
        self.stop()
        folder = Folder(self.root, self.file, Path("out"))
        self.session = self._stack.enter_context(open_session(folder, classes, self.settings))
        self.app = build_app(self.session, SECRET)
        self.client = self.app.test_client()
        return self

    def stop(self):
        self._stack.close()

    def kill(self):
        """Stop without any further write."""
        self.session.look_at_file = lambda: None
        self.stop()

    def post(self, route, code=200, **body):
        body.setdefault("seen", self.session.snapshot.step)
        response = self.client.post(f"/{SECRET}/api/{route}", json=body)
        assert response.status_code == code, response.json
        return response.json

    def status(self):
        return self.client.get(f"/{SECRET}/api/status").json

    def id_of(self, name):
        return next(photo.id for photo in self.session.snapshot.catalogue.photos if photo.name == name)

    def give(self, name, label, before=None, **flags):
        """Label one photo, and return the name of the step."""
        answer = self.post("label", changes=[{"id": self.id_of(name), "label": label, "before": before, **flags}])
        assert answer["refused"] == {}
        return answer["step"]

    def review(self, part="labels", name=None):
        return self.post("review", part=part, name=name, start=0, count=200)["items"]

    def labels(self):
        """Return the labels as the page shows them."""
        return {card["name"]: card["label"] for card in self.review()}

    def classes(self):
        return {own["name"]: own["digit"] for own in self.status()["classes"]}

    def notices(self):
        return " ".join(notice["text"] for notice in self.status()["notices"])

    def stored(self):
        """Return the labels as `train` reads them from the file."""
        rows = read_label_rows(self.file) if self.file.exists() else []
        return {row.path.removeprefix(f"{self.root.name}/"): row.label for row in rows if row.label}


class Editor:
    """A spreadsheet that has opened a label file, and saves what it holds whatever has happened since."""

    def __init__(self, file="labels.csv"):
        self.file = Path(file)
        text = self.file.read_text("utf-8-sig")
        self.header, *self.rows = csv.reader(io.StringIO(text), delimiter=";" if text.startswith("path;") else ",")

    def row(self, name):
        return next(row for row in self.rows if row[0] == f"photos/{name}")

    def set(self, name, label):
        self.row(name)[1] = label
        return self

    def delete(self, name):
        self.rows.remove(self.row(name))
        return self

    def save(self, delimiter=",", encoding="utf-8"):
        with self.file.open("w", encoding=encoding, newline="") as stream:
            csv.writer(stream, delimiter=delimiter).writerows([self.header, *self.rows])
        return self
