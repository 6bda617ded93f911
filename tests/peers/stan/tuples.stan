// stanli runs no tuples, complex numbers or stochastic matrices.
data {
  tuple(real, vector[2]) centre;
}
parameters {
  array[2] tuple(real<lower=0>, vector[2]) pair;
  complex z;
  row_stochastic_matrix[2, 3] by_row;
  column_stochastic_matrix[3, 2] by_column;
}
model {
  if (centre.1 < 0) fatal_error("it is negative");
  for (i in 1:2) {
    pair[i].1 ~ lognormal(centre.1 * i, 0.1);
    pair[i].2 ~ normal(centre.2 * i, 0.1);
  }
  by_row[1] ~ dirichlet([1, 2, 3]);
  by_column[:, 2] ~ dirichlet([4, 2, 3]);
  [get_real(z), get_imag(z)] ~ normal([5, 7], 0.1);
}
generated quantities {
  tuple(real, real) drawn = (pair[2].2[1], normal_rng(0, 1));
}
