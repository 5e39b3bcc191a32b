import nbclient
import nbformat
import pytest

CELLS = [
    """
import fedley

class Half(fedley.Part):
    def upload(self, client, delta):
        return delta / 2

seen = []
rows = fedley.compare(method=["fedavg", Half()], model="linear", rounds=2, seeds=1, workers=2, on_round=seen.append)
rows
""",
    "fedley.Run(rows.folder / rows[1]['folder'])",
    "sorted((record['method'], record['round']) for record in seen)",
]


@pytest.mark.slow
def test_a_kernel_compares_its_own_part_on_workers_and_displays_the_results(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS)])
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=300)
    study, run, rounds = (cell.outputs[-1].data for cell in notebook.cells)
    assert "fedavg leads with" in study["text/html"]
    assert "<td>half</td>" in study["text/html"]
    assert "half, finished" in run["text/html"]
    assert rounds["text/plain"] == "[('fedavg', 1), ('fedavg', 2), ('half', 1), ('half', 2)]"
    assert "one at a time" not in str(notebook.cells[0].outputs)
