"""The reference and hard posteriors in PyMC, so that nutpie can compile them as its users do.

Each has the latents of its namesake in `posteriors` or `hard_posteriors`.
"""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def eight_schools_noncentred(y, sigma, **_):
    mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
    pm.Normal("y", mu + tau * pm.Normal("offset", shape=len(y)), sigma, observed=y)


def arK(y, K, T):
    lags = np.stack([y[K - k : T - k] for k in range(1, K + 1)], axis=1)
    mean = pm.Normal("alpha", 0, 10) + lags @ pm.Normal("beta", 0, 10, shape=K)
    pm.Normal("y", mean, pm.HalfCauchy("sigma", 2.5), observed=y[K:])


def garch(y, sigma1, **_):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat", pt.log(1 - alpha1))
    first = pt.as_tensor(np.float64(sigma1**2))
    later = pytensor.scan(
        lambda shock, variance, beta1: shock + beta1 * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def kidiq(kid_score, mom_iq, **_):
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * mom_iq, pm.HalfCauchy("sigma", 2.5), observed=kid_score)


def sblri(X, y, D, **_):
    pm.Normal("y", X @ pm.Normal("beta", 0, 10, shape=D), pm.HalfNormal("sigma", 10), observed=y)


def diamonds(X, Y, **_):
    mean = pm.StudentT("Intercept", 3, mu=8, sigma=10) + X @ pm.Normal("b", shape=X.shape[1])
    pm.Normal("Y", mean, pm.HalfStudentT("sigma", 3, 10), observed=Y)


def eight_schools(J, y, sigma):
    theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=J)
    pm.Normal("y", theta, sigma, observed=y)


def GLMM_Poisson(n, year, C):
    b = pm.Uniform("b", -10, 10, shape=4)
    noise = pm.Normal("noise", 0, pm.Uniform("sigma", 0, 5), shape=n)
    log_rate = b[0] + b[1] * year + b[2] * year**2 + b[3] * year**3 + noise
    pm.Poisson("C", pt.exp(log_rate), observed=C)


def irt_2pl(y, **_):
    items, persons = y.shape
    s1, s2, s3 = (pm.HalfCauchy(name, 2) for name in ("s1", "s2", "s3"))
    ability = pm.Normal("ability", 0, s1, shape=persons)
    slope = pm.LogNormal("slope", 0, s2, shape=items)
    hard = pm.Normal("hard", pm.Normal("mu", 0, 5), s3, shape=items)
    pm.Bernoulli("y", logit_p=slope[:, None] * (ability - hard[:, None]), observed=y)


def radon_mn(J, county_idx, floor_measure, log_radon, **_):
    def county_effects(name):
        mu, scale = pm.Normal(f"mu_{name}", 0, 10), pm.HalfNormal(f"scale_{name}")
        return pm.Normal(name, mu, scale, shape=J)[county_idx - 1]

    mean = county_effects("a") + floor_measure * county_effects("b")
    pm.Normal("log_radon", mean, pm.HalfNormal("sigma"), observed=log_radon)


def radon_mn_noise_scales(J, county_idx, floor_measure, log_radon, **_):
    mu, tau = pm.Normal("mu", 0, 2, shape=3), pm.HalfNormal("tau", shape=2)
    za, zs = (pm.Normal(name, shape=J)[county_idx - 1] for name in ("za", "zs"))
    mean = mu[0] + tau[0] * za + mu[1] * floor_measure
    pm.Normal("log_radon", mean, pt.exp(mu[2] + tau[1] * zs), observed=log_radon)


def lsat(N, T, answer, **_):
    alpha, beta = pm.Normal("alpha", 0, 100, shape=T), pm.HalfNormal("beta", 100)
    logits = beta * pm.Normal("theta", shape=N)[:, None] - alpha
    pm.Bernoulli("answer", logit_p=logits, observed=answer)


def traffic_accident_nyc(N, node1, node2, y, E, scaling_factor, **_):
    own, phi, rho = pm.Normal("own", shape=N), pm.Flat("phi", shape=N), pm.Beta("rho", 0.5, 0.5)
    pm.Potential("neighbours", -0.5 * pt.sum((phi[node1 - 1] - phi[node2 - 1]) ** 2))
    pm.Potential("sum_to_zero", pm.logp(pm.Normal.dist(0, 0.001 * N), phi.sum()))
    effect = pt.sqrt(1 - rho) * own + pt.sqrt(rho / scaling_factor) * phi
    pm.Poisson("y", E * pt.exp(pm.Normal("level") + pm.HalfNormal("sigma") * effect), observed=y)
