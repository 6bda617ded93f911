// As much of BridgeStan's C interface as tracekit calls, over a program that CmdStan has compiled.
// BridgeStan's own sources are in no package, and would have to be downloaded.
#include <stan/io/json/json_data.hpp>
#include <stan/math/rev/functor/gradient.hpp>
#include <stan/model/model_base.hpp>

#include <boost/algorithm/string/join.hpp>
#include <cstring>

using Model = stan::model::model_base;
using Flat = Eigen::Map<Eigen::VectorXd>;
Model& new_model(stan::io::var_context&, unsigned, std::ostream*);

template <class Action>
int attempt(char** error, Action action) {
  try {
    action();
    return 0;
  } catch (const std::exception& caught) {
    *error = strdup(caught.what());
    return -1;
  }
}

std::vector<std::string> names(Model* model, bool transformed, bool generated) {
  std::vector<std::string> found;
  model->constrained_param_names(found, transformed, generated);
  return found;
}

extern "C" {
int bs_major_version = 2, bs_minor_version = 9, bs_patch_version = 0;

Model* bs_model_construct(const char* text, unsigned seed, char** error) {
  Model* model = nullptr;
  attempt(error, [&] {
    std::istringstream stream(text);
    stan::json::json_data data(stream);
    model = &new_model(data, seed, &std::cout);
  });
  return model;
}
void bs_model_destruct(Model* model) { delete model; }
void bs_free_error_msg(char* message) { free(message); }
const char* bs_model_info(Model*) { return "STAN_THREADS=false"; }
stan::rng_t* bs_rng_construct(unsigned seed, char**) { return new stan::rng_t(0, 0, 1, seed); }
void bs_rng_destruct(stan::rng_t* generator) { delete generator; }

int bs_param_unc_num(Model* model) { return model->num_params_r(); }
int bs_param_num(Model* model, bool transformed, bool generated) {
  return names(model, transformed, generated).size();
}
const char* bs_param_names(Model* model, bool transformed, bool generated) {
  return strdup(boost::join(names(model, transformed, generated), ",").c_str());
}
const char* bs_param_unc_names(Model* model) {
  std::vector<std::string> found;
  model->unconstrained_param_names(found, false, false);
  return strdup(boost::join(found, ",").c_str());
}

int bs_param_constrain(Model* model, bool transformed, bool generated, double* position,
                       double* values, stan::rng_t* generator, char** error) {
  return attempt(error, [&] {
    Eigen::VectorXd given = Flat(position, model->num_params_r()), found;
    stan::rng_t unused;
    model->write_array(generator ? *generator : unused, given, found, transformed, generated);
    Flat(values, found.size()) = found;
  });
}
int bs_param_unconstrain(Model* model, double* values, double* position, char** error) {
  return attempt(error, [&] {
    Eigen::VectorXd given = Flat(values, bs_param_num(model, false, false)), found;
    model->unconstrain_array(given, found);
    Flat(position, found.size()) = found;
  });
}
int bs_log_density_gradient(Model* model, bool, bool, double* position, double* density,
                            double* gradient, char** error) {
  return attempt(error, [&] {
    Eigen::VectorXd given = Flat(position, model->num_params_r()), found;
    auto at = [&](auto point) { return model->log_prob_propto_jacobian(point, nullptr); };
    stan::math::gradient(at, given, *density, found);
    Flat(gradient, found.size()) = found;
  });
}

// The Python package looks these up.
void bs_set_print_callback() {}
void bs_name() { abort(); }
void bs_log_density() { abort(); }
void bs_log_density_hessian() { abort(); }
void bs_log_density_hessian_vector_product() { abort(); }
void bs_param_initialize() { abort(); }
void bs_param_unconstrain_json() { abort(); }
}
