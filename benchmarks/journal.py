"""A run's progress on disk, after each case, so that a killed run loses nothing and can go on."""

import json


class Journal:
    """Has the shape of pytest-benchmark's JSON, plus the ids of the cases that were started."""

    def __init__(self, path):
        self.path = path
        earlier = json.loads(path.read_text()) if path.exists() else {}
        self.content = {"benchmarks": [], "started": []} | earlier

    def has_started(self, case):
        return case in self.content["started"]

    def start(self, case):
        self._append("started", case)

    def record(self, row):
        self._append("benchmarks", {"extra_info": row})

    def _append(self, key, entry):
        self.content[key].append(entry)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(self.content))
        draft.replace(self.path)
