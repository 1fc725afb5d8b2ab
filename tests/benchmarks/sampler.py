"""The Gaussian process beside NumPyro's NUTS, and at the sizes of marquand2013 (simulated)."""

import numpy as np
from sklearn.metrics import balanced_accuracy_score, log_loss

from bids_app.learning.gaussian_process import MultinomialGP
from bids_app.learning.laplace import contrasts
from tests.benchmarks.timing import Row, cpu_seconds, main

CONTRASTS = ((16, 13, 18), (16, 13, 18, 18), (16, 13, 11, 6), (16, 13, 18, 11, 6))


def cohort(sizes, effect, seed, fresh=1, columns=1000):
    """(X, y) to train on, and `fresh` more of each class, with variances that fall as 1 / rank."""
    rng = np.random.default_rng(seed)
    classes = np.arange(len(sizes))
    y = np.concatenate([np.repeat(classes, sizes), np.repeat(classes, fresh)])
    spread = np.arange(1, columns + 1) ** -0.5
    means = rng.normal(size=(len(sizes), columns)) * effect * spread
    X = rng.normal(size=(len(y), columns)) * spread + means[y]
    X = np.linalg.qr(X.T, mode="r").T.copy()
    n = sum(sizes)
    return X[:n], y[:n], X[n:], y[n:]


def nuts(X, y, new, draws):
    """Predictions, weights, the least effective sample size, and CPU-seconds once compiled."""
    import jax
    import numpyro
    from numpyro.diagnostics import effective_sample_size
    from numpyro.distributions import Categorical, Normal

    scale = 4 / np.sqrt(X.var(axis=0).sum())
    train, test = (np.c_[scale * (x - X.mean(axis=0)), np.full(len(x), 4)] for x in (X, new))
    # NUTS gets its best form: contrasts only, along the axes that suit a diagonal mass matrix.
    axes = np.linalg.svd(train)[2].T
    rows = contrasts(y.max() + 1)

    def model():
        weights = numpyro.sample("w", Normal().expand([len(axes), len(rows)]).to_event(2))
        numpyro.sample("y", Categorical(logits=(train @ axes) @ weights @ rows), obs=y)

    def chain(key):
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(model), num_warmup=300, num_samples=draws, progress_bar=False
        )
        mcmc.run(key)
        return mcmc.get_samples()["w"]

    key = jax.random.PRNGKey(0)
    compiled = jax.jit(chain).lower(key).compile()
    sampled, seconds = cpu_seconds(lambda: np.asarray(compiled(key)))
    weights = axes @ (sampled @ rows)
    odds = np.exp(test @ weights)
    return (
        (odds / odds.sum(axis=2, keepdims=True)).mean(axis=0),
        scale * weights.mean(axis=0)[:-1].T,
        effective_sample_size((train @ weights)[None]).min(),
        seconds,
    )


def against_numpyro(sizes):
    X, y, new, _ = cohort(sizes, 0.3, seed=1, fresh=4)
    expected, weights, effective, peer_seconds = nuts(X, y, new, 2000)
    models, seconds = cpu_seconds(
        lambda: [MultinomialGP(calibrate=False, random_state=s).fit(X, y) for s in range(3)]
    )
    gp = models[0]
    note = (
        f"probabilities within {np.abs(gp.predict_proba(new) - expected).max():.3f}; weights "
        f"correlate {np.corrcoef(gp.weights_.ravel(), weights.ravel())[0, 1]:.4f}; "
        f"R-hat {gp.r_hat_:.4f}"
    )
    return Row(
        "1,000 effective samples",
        f"{len(y)} people, {len(sizes)} classes",
        1000 * seconds / sum(model.effective_samples_ for model in models),
        "NumPyro NUTS",
        1000 * peer_seconds / effective,
        note,
    )


def fit_and_predict(method, sizes, repeats):
    cohorts = [cohort(sizes, 0.6 * seed / repeats, seed) for seed in range(repeats)]

    def fit(X, y, new, _):
        model = MultinomialGP(method).fit(X, y)
        model.predict(new)
        return model.r_hat_

    r_hats, seconds = cpu_seconds(lambda: [fit(*each) for each in cohorts])
    note = f"worst R-hat of {repeats}: {max(r_hats):.5f}" if method == "mcmc" else ""
    size = f"{sum(sizes)} people, {len(sizes)} classes"
    return Row(f"fit and predict, {method}", size, seconds / repeats, note=note)


def correction(effect):
    """What correcting variance inflation does to predictions of fresh people."""

    def judge(calibrate, seed):
        X, y, new, true = cohort(CONTRASTS[0], effect, seed, fresh=60)
        p = MultinomialGP(calibrate=calibrate).fit(X, y).predict_proba(new)
        return balanced_accuracy_score(true, p.argmax(axis=1)), log_loss(true, p)

    (off, on), seconds = cpu_seconds(
        lambda: np.mean([[judge(c, seed) for seed in range(12)] for c in (False, True)], axis=1)
    )
    note = f"balanced accuracy {off[0]:.3f} to {on[0]:.3f}; log loss {off[1]:.2f} to {on[1]:.2f}"
    return Row("the correction, off to on", f"12 cohorts, effect {effect}", seconds, note=note)


def run(scale=1):
    MultinomialGP().fit(*cohort((5, 5), 1, 0)[:2]).predict(np.zeros((1, 12)))
    sizes = [np.multiply(each, scale) for each in CONTRASTS]
    rows = [against_numpyro(sizes[0]), against_numpyro(sizes[-1])]
    for method in ("mcmc", "laplace"):
        rows += [fit_and_predict(method, each, max(20 // scale, 1)) for each in sizes]
    return rows + [correction(effect) for effect in (0.0, 0.2, 0.4)]


if __name__ == "__main__":
    main(run)
