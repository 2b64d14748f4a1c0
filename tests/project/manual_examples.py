"""PAGE...: runs each page's Python examples in order, as one script in a folder of its own. ``model`` is given."""

import os
import sys
from pathlib import Path

import common
import docutils.core
import docutils.nodes
import wandb


def examples(page):
    tree = docutils.core.publish_doctree(Path(page).read_text(), settings_overrides={"halt_level": 2})
    return [block.astext() for block in tree.findall(docutils.nodes.literal_block) if "python" in block["classes"]]


if __name__ == "__main__":
    top = Path.cwd()
    for page in sys.argv[1:]:
        (top / Path(page).stem).mkdir()
        os.chdir(top / Path(page).stem)
        for example in examples(page):
            model = common.Regression()
            exec(example, globals())  # here, so that its functions can be pickled
            common.note("example", page=Path(page).stem)
        wandb.finish()
