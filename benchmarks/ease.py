"""EASE (Steck, 2019) in NumPy: ridge regression of every item on all other items."""

import numpy as np
from scipy import linalg, sparse


def fit_ease_weights(matrix: sparse.csr_matrix, regularization: float) -> np.ndarray:
    """Return the dense item-by-item weights for a binary float32 user-by-item `matrix`."""
    gram = (matrix.T @ matrix).toarray(order="F")
    gram[np.diag_indices_from(gram)] += regularization
    weights = linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
    weights /= -weights.diagonal()
    np.fill_diagonal(weights, 0)
    return weights


def compute_ease_scores(
    matrix: sparse.csr_matrix, users: np.ndarray, regularization: float
) -> np.ndarray:
    """Return the scores of all items for the rows `users` of `matrix`."""
    user_count, item_count = matrix.shape
    if item_count <= user_count:
        return matrix[users] @ fit_ease_weights(matrix, regularization)
    # With P = (XᵀX + λI)⁻¹, Woodbury's identity gives XP and diag(P) from the smaller XXᵀ.
    ratings = matrix.toarray().astype(float)
    kernel = ratings @ ratings.T + regularization * np.eye(user_count)
    products = linalg.solve(kernel, ratings, assume_a="pos")
    diagonal = (1 - (ratings * products).sum(axis=0)) / regularization
    return ratings[users] - products[users] / diagonal
