"""Detect Student-t noise around the linear predictor, for which there are faster transitions."""

from pytensor.tensor.random.basic import StudentTRV

from gpppl.analysis.hyperparameters import Hyperparameters
from gpppl.analysis.observations import Observations
from gpppl.analysis.predictor import LinearPredictor
from gpppl.graph.affine import strip_broadcasts, strip_identities
from gpppl.graph.interpreter import BatchedGraphFunction, KnownValues, depends_on
from gpppl.kernels.algebra import Kernel
from gpppl.samplers.scale_mixture import StudentNoise
from gpppl.utils.types import Array


def find_student_noise(
    observations: Observations,
    predictor: LinearPredictor,
    hyper: Hyperparameters,
    known: KnownValues,
) -> StudentNoise | None:
    """Return None unless y ~ StudentT(ν, predictor, σ), and ν and σ share no θ with `predictor`."""
    node = observations.variable.owner
    if not isinstance(node.op, StudentTRV):
        return None
    nu, mu, sigma = node.op.dist_params(node)
    is_location = strip_broadcasts(mu) is strip_identities(predictor.node)
    if not is_location or depends_on([nu, sigma], [predictor.node]):
        return None
    noise_rvs = [rv for rv in hyper.rvs if depends_on([nu, sigma], [rv], hyper.rvs)]
    if depends_on(predictor.graphs, noise_rvs, hyper.rvs):
        return None
    evaluate_parameters = BatchedGraphFunction(hyper.rvs, [nu, sigma], known)

    def evaluate_noise(thetas: Array) -> tuple[Array, Array, Array]:
        count = len(thetas)
        log_prior, values = hyper.evaluate_prior(thetas)
        nu, sigma = (
            x.reshape(count, -1).astype(float) for x in evaluate_parameters(count, *values)
        )
        return log_prior, nu, sigma

    def evaluate_signal(thetas: Array) -> tuple[Array, list[list[Kernel]], Array]:
        count = len(thetas)
        log_prior, values = hyper.evaluate_prior(thetas)
        kernels = predictor.bind_kernels(count, values)
        return log_prior, kernels, observations.y - predictor.compute_offsets(count, values)

    axes = [axis for rv in noise_rvs for axis in hyper.get_coordinates(rv)]
    return StudentNoise(axes, evaluate_noise, evaluate_signal)
