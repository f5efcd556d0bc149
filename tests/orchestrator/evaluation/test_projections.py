import numpy as np
import pytest
from sklearn.decomposition import PCA

import orchestrator

GRID = """
cells: {task: normal_means, k: 8, m: 4, l: 1, h: 1, epochs: [0, 30]}
evaluate: {samples: 32, projections: 20}
"""


def test_projections_match_pool_pca_at_every_epoch(sweep, tmp_path):
    sweep(GRID, "evaluate.projections=0")
    assert sweep(GRID).steps == 0
    table = orchestrator.load(tmp_path / "store", "projections")
    for (epochs, distribution), rows in table.groupby(["epochs", "distribution"]):
        model = orchestrator.load_model(tmp_path / "store", epochs=epochs)
        pool = next(model.cell.problem.pool(8)).double().numpy()
        prompts, pca = model.cell.problem.test_prompts(distribution, range(20)), PCA(2).fit(pool)
        expected = {
            "pool": pool,
            "target": prompts.functions,
            "shrinkage": prompts.x[:, 0] / 2,
            "model": model(prompts.tokens)[..., 0],
        }
        assert set(rows.estimator) == {*expected, "memorization"}
        for name, vectors in expected.items():
            actual = rows[rows.estimator == name].sort_values("sample")[["x", "y"]]
            np.testing.assert_allclose(actual, pca.transform(np.asarray(vectors)), atol=1e-4)
        if distribution == "train":
            members = rows[rows.estimator == "model"].sort_values("sample").member
            np.testing.assert_array_equal(pool[members], prompts.functions)


@pytest.mark.parametrize(("k", "member_count"), [(1, 1), (2, 2), ("inf", 0)])
def test_projections_have_two_axes_for_degenerate_pool(sweep, tmp_path, k, member_count):
    sweep(GRID, f"k={k}", "epochs=0", "evaluate.distributions=prior")
    table = orchestrator.load(tmp_path / "store", "projections")
    assert (table.estimator == "pool").sum() == member_count
    assert (table.query("estimator == 'target'")[["x", "y"]].std() > 0.5).all()
