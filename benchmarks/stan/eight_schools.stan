data {
  int J;
  vector[J] y, sigma;
}
parameters {
  real mu;
  real<lower=0> tau;
  vector[J] score;
}
transformed parameters {
  vector[J] theta = mu + tau * score;
}
model {
  mu ~ normal(0, 5);
  tau ~ cauchy(0, 5);
  score ~ std_normal();
  y ~ normal(theta, sigma);
}
