// Warmup learns no centring for a Stan program, so this one is non-centred by hand.
data {
  int N, J;
  array[N] int county_idx;
  vector[N] floor_measure, log_radon;
}
parameters {
  vector[2] mu;
  vector<lower=0>[2] scale;
  vector[J] score_a, score_b;
  real<lower=0> sigma;
}
model {
  vector[J] a = mu[1] + scale[1] * score_a, b = mu[2] + scale[2] * score_b;
  mu ~ normal(0, 10);
  scale ~ std_normal();
  score_a ~ std_normal();
  score_b ~ std_normal();
  sigma ~ std_normal();
  log_radon ~ normal(a[county_idx] + floor_measure .* b[county_idx], sigma);
}
