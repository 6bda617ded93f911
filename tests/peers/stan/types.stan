// Every constrained type that stanli has, an ODE and reduce_sum.
functions {
  vector decay(real t, vector state, real rate) {
    return [-rate * state[1], rate * state[1] - state[2]]';
  }
  real part(array[] real slice, int first, int last, real mu, real scale) {
    return normal_lpdf(slice | mu, scale);
  }
  real uneven(matrix m) {
    return sum(sin(cumulative_sum(to_vector(m))));
  }
}
data {
  array[6] real y;
}
parameters {
  real free;
  real<lower=0> low;
  real<upper=free> high;
  array[2] vector<lower=-1, upper=low>[3] between;
  real<offset=free, multiplier=low> scaled;
  simplex[4] shares;
  unit_vector[3] direction;
  sum_to_zero_vector[4] effects;
  sum_to_zero_matrix[2, 3] interactions;
  ordered[3] cuts;
  positive_ordered[3] times;
  cholesky_factor_corr[3] corr_factor;
  cholesky_factor_cov[3, 2] cov_factor;
  corr_matrix[3] correlations;
  cov_matrix[2] covariance;
}
transformed parameters {
  array[2] vector[2] states = ode_rk45_tol(decay, [1, 0]', 0, {1, 2}, 1e-12, 1e-12, 10000, low);
}
model {
  target += reduce_sum(part, y, 1, high + scaled, low);
  target += uneven(append_col(between[1], between[2])) + uneven(append_col(states[1], states[2]));
  target += uneven(append_col(shares, effects)) + uneven(append_col(direction, cuts .* times));
  target += uneven(interactions) + uneven(cov_factor);
  corr_factor ~ lkj_corr_cholesky(2);
  correlations ~ lkj_corr(3);
  target += wishart_lpdf(covariance | 4, identity_matrix(2));  // With ~, stanli keeps a constant.
}
