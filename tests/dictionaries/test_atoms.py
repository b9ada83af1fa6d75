from dataclasses import dataclass, replace

import numpy as np
import pytest
import pywt
from scipy import sparse
from sklearn.gaussian_process import kernels

from toys import sample_observations as get_cartpole_states
from vpi_agents import VPI, Transitions
from vpi_agents.dictionaries import RBF, Atoms, Dictionary, Features, Fourier, Indicators, Tiles, Wavelets
from vpi_agents.dictionaries.base import to_dense
from vpi_agents.dictionaries.polynomial import DegreeScales
from vpi_agents.dictionaries.wavelets import FAMILIES, TABLE_RESOLUTION, tabulate_family
from vpi_agents.learners.features.regression import build_atoms
from vpi_agents.learners.features.representation import draw_sample

DICTIONARIES = [
    RBF(),
    RBF(kernel="gaussian"),
    Tiles(),
    Wavelets(),
    Wavelets("haar"),
    Wavelets("db3"),
    Fourier(),
    Features(np.sin),
]


def make_sample(states, category_counts, rng):
    zeros = np.zeros(len(states), int)
    return draw_sample(Transitions(states, zeros, zeros, states, zeros), category_counts, rng)


def build_test_atoms(dictionary, states, residuals=None, category_counts=None):
    rng = np.random.default_rng(0)
    sample = make_sample(
        states, np.zeros(states.shape[1], int) if category_counts is None else np.array(category_counts), rng
    )
    return dictionary.build(sample if residuals is None else replace(sample, states=states, residuals=residuals), rng)


def make_states(state_count=2000, feature_count=3):
    return np.random.default_rng(1).normal(size=(state_count, feature_count)) * np.logspace(-3, 3, feature_count) + 5


@pytest.mark.parametrize(
    "dictionary", [*DICTIONARIES, RBF() + Tiles() + Features(np.cos)], ids=lambda value: type(value).__name__
)
def test_subset_single_state_and_float32_match_full_evaluation(dictionary):
    states = make_states()
    atoms = build_test_atoms(dictionary, states)
    values, indices = to_dense(atoms(states)), np.arange(0, len(atoms), 2)
    assert values.shape == (2000, len(atoms)) and np.abs(values).max() <= 1.01 and np.abs(values).max(axis=0).all()
    np.testing.assert_allclose(to_dense(atoms.select(indices)(states)), values[:, indices], atol=1e-9)
    np.testing.assert_allclose(to_dense(atoms(states[7:8]))[0], values[7], atol=1e-9)
    np.testing.assert_allclose(to_dense(atoms(states, np.float32)), values, atol=1e-4)
    assert np.isfinite(to_dense(atoms(states * 1e30))).all()


@pytest.mark.parametrize(
    ("kernel", "reference"), [("matern", kernels.Matern(0.7, nu=1.5)), ("gaussian", kernels.RBF(0.7))]
)
def test_radial_atoms_match_scikit_learns_kernels(kernel, reference):
    states = make_states()
    atoms = build_test_atoms(RBF(widths=(0.7,), kernel=kernel), states)
    points = (states - states.mean(axis=0)) / states.std(axis=0) / np.sqrt(3)
    np.testing.assert_allclose(atoms(states), reference(points, atoms.centres), atol=1e-7)


@pytest.mark.parametrize("family", FAMILIES)
def test_wavelets_satisfy_two_scale_relations_and_partition_of_unity(family):
    filters, (scaling, wavelet, _) = pywt.Wavelet(FAMILIES[family]), tabulate_family(family)
    positions = np.arange(len(scaling))
    for table, taps in ((scaling, filters.rec_lo), (wavelet, filters.rec_hi)):  # the two-scale relations
        reconstructed = sum(
            tap * np.interp(2 * positions - k * TABLE_RESOLUTION, positions, scaling) for k, tap in enumerate(taps)
        )
        assert np.corrcoef(table, reconstructed)[0, 1] > 0.999
    assert abs(wavelet.mean()) < 1e-9
    translates = np.bincount(np.arange(len(scaling)) % TABLE_RESOLUTION, scaling)
    np.testing.assert_allclose(translates, translates[0], rtol=1e-9)  # the scaling functions sum to a constant


@pytest.mark.parametrize("dictionary", [Tiles(), Wavelets()])
def test_atom_count_does_not_grow_with_feature_count(dictionary):
    max_atoms = getattr(dictionary, "n_tiles", None) or dictionary.n_atoms
    assert all(
        max_atoms / 2 < len(build_test_atoms(dictionary, make_states(feature_count=count))) <= max_atoms
        for count in (8, 100)
    )


@pytest.mark.parametrize("dictionary", [Tiles(n_tiles=100, widths=(0.3,)), Wavelets(width=0.2)])
def test_atoms_concentrate_at_large_residuals(dictionary):
    states = np.random.default_rng(0).uniform(size=(2000, 2))
    is_in_corner = (states > 0.8).all(axis=1)
    uniform, prioritized = (
        to_dense(build_test_atoms(dictionary, states, residuals)(states[is_in_corner]))
        for residuals in (None, is_in_corner * 1.0)
    )
    assert (prioritized != 0).mean() > 1.3 * (uniform != 0).mean()


def test_tiles_are_offset_asymmetrically_visited_and_sparse():
    states = make_states()
    atoms = build_test_atoms(Tiles(n_tiles=10**5, n_groups=3, n_tilings=8, widths=(0.3,)), states)
    values = atoms(states)
    assert sparse.issparse(values) and (np.diff(values.indptr) == 24).all()
    assert (values.sum(axis=0) > 0).all() and atoms(states + 1e6).sum() == 0
    for offsets, inverse_widths in zip(
        atoms.grid.offsets.reshape(3, 8, -1), atoms.grid.inverse_widths[::8], strict=True
    ):
        np.testing.assert_allclose(
            np.diff(offsets, axis=0)[:, inverse_widths > 0], [np.array([1, 3, 5, 7])[inverse_widths > 0] / 8] * 7
        )


def test_indicators_of_a_small_space_are_one_hot():
    states = np.array([[0, -1], [2, 1], [0, -1], [0, 1]], float)
    values = build_test_atoms(Indicators(), states, category_counts=[3, 3])(states)
    np.testing.assert_array_equal(values @ values.T, (states[:, None] == states).all(axis=2))


@pytest.mark.parametrize("dictionary", [RBF(), Tiles(), Wavelets(), Fourier()])
def test_atoms_are_invariant_to_category_numbering(dictionary):
    rng = np.random.default_rng(0)
    states = np.c_[rng.choice(4, 500, p=[0.4, 0.3, 0.2, 0.1]), rng.normal(size=500)]
    grams = []
    for codes in ([0, 1, 2, 3], [700, 0, 999, 1]):
        renumbered_states, rng = np.c_[np.take(codes, states[:, 0].astype(int)), states[:, 1]], np.random.default_rng(0)
        sample = make_sample(renumbered_states, np.array([1000, 0]), rng)
        values = to_dense(
            build_atoms(
                dictionary if not isinstance(dictionary, Tiles) else Tiles(10**5), sample, DegreeScales(0, 1, 1), rng
            )(renumbered_states)
        )
        grams.append(values @ values.T)
    np.testing.assert_allclose(*grams, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: np.array([x[0], x[1]]), "batch"), (lambda x: x * np.nan, "NaN")]
)
def test_error_names_invalid_feature_function(function, message):
    with pytest.raises(ValueError, match=f"custom_features.*{message}"):
        build_test_atoms(Features(function, "custom_features"), make_states())


@dataclass(frozen=True)
class Ramps(Atoms):
    knots: np.ndarray

    def __len__(self):
        return self.knots.size

    def __call__(self, states, dtype=np.float64):
        return np.maximum(states[:, None] - self.knots, 0).reshape(len(states), -1)


@dataclass(frozen=True)
class Hinges(Dictionary):
    def build(self, sample, rng):
        return Ramps(np.quantile(sample.states, [0.25, 0.5, 0.75], axis=0))


def test_custom_dictionary_trains_and_saves(tmp_path):
    model = VPI(Hinges(), "CartPole-v1", seed=0).learn(300)
    model.save(tmp_path / "model")
    loaded = VPI.load(tmp_path / "model", custom_objects={"Hinges": Hinges, "Ramps": Ramps})
    assert np.ptp(model.q_values(get_cartpole_states())) > 1
    np.testing.assert_array_equal(loaded.q_values(get_cartpole_states()), model.q_values(get_cartpole_states()))
