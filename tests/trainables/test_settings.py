from trainables.cell import Cell


def test_model_copy_drops_cached_ids():
    cell = Cell.from_config({"task": "normal_means"})
    cached_values = cell.training.run_identity_json, cell.task.identity_digest
    training = cell.training.model_copy(update={"seed": 1})
    task = cell.task.model_copy(update={"n": 8})
    copied_run_id = Cell(task, cell.model, training).run_id
    assert copied_run_id == cell.with_settings(seed=1, n=8).run_id != cell.run_id
    assert (cell.training.run_identity_json, cell.task.identity_digest) == cached_values
