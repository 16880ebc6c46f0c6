"""The samplers' tuning constants, each with its reason.

None of them changes a chain's stationary distribution. They set the cost of a run, its mixing,
and which modes the searches find. Differences of log densities and of log masses are in nats.
"""

# The move of θ.

PROPOSAL_BATCH_SIZE = 128
"""Independence proposals are drawn and evaluated in batches, to amortize Python's overhead."""
LOCAL_PROBABILITY_PER_AUTOCORRELATION = 0.02
"""A proposal with a longer predicted autocorrelation time needs more random-walk steps."""
MAX_BASE_LOCAL_PROBABILITY = 0.3
"""At a typical θ most steps are independence steps, which alone cross between modes."""
MAX_LOCAL_PROBABILITY = 0.7
"""Below 1, so that independence steps can enter and leave the proposal's light tails."""
RANDOM_WALK_SCALE = 2.4
"""Divided by √dimension, the optimal scale of a random walk on a Gaussian target."""
INITIAL_CANDIDATE_COUNT = 200
"""A chain tries this many initial θ, since a draw of f may have zero likelihood at any of them."""

# The trajectories of θ.

MIN_TRAJECTORY_DIMENSION = 5
"""With fewer hyperparameters, a mixture fits the posterior as well as a surrogate does."""
MAX_INDEPENDENCE_DIMENSION = 12
"""With more, independence proposals fail even where only they would cross between the modes."""
TRAJECTORY_DURATION = 1.6
"""A quarter period of a standard normal, which decorrelates both θ and its square."""
SURROGATE_TRAJECTORY_COUNT = 6
"""Per move. One would leave skewed coordinates correlated, and each costs little."""
SURROGATE_TIME_POWER = 1.7
"""Warm-up rarely reaches a surrogate's largest errors, so it underestimates long stalls."""
MAX_SLOWNESS = 3.0
"""A coordinate that is wider than the mass matrix implies lengthens trajectories up to this."""
SURROGATE_STEP_SIZE = 0.6
"""Keeps the leapfrog's energy error well below the error of a good surrogate."""
MAX_SURROGATE_STEPS = 100
"""Bounds the cost of a trajectory on a very stiff surrogate."""
INITIAL_IMPULSE_INTERVAL = 0.6
"""Stable where the posterior is up to three times narrower than its Laplace approximation."""
MAX_IMPULSE_COUNT = 32
"""Bounds the cost of one trajectory."""
IMPULSE_ACCEPTANCE = 0.75
"""Above the optimum for a Gaussian, 0.65, because the curvature varies over the posterior."""
IMPULSE_LEARNING_RATE = 0.3
"""Constant, since each refit of the surrogate changes the best interval."""
IMPULSE_COST_ODDS = (0.15, 4.0)
"""Bounds on the total cost of the moves with impulses, over that of the moves without."""
MOVE_COST = 2
"""In log densities: the Metropolis test, and the factor of K from which f is drawn."""
MAX_SURROGATE_ERROR = 3.5
"""Where the surrogate is lower still, a move with impulses ends the stall."""
REFINEMENT_POINT_COUNT = 300
"""Draws of a slow run at which the surrogate gets new gradients."""
SHORT_TRAJECTORY_PROBABILITY = 0.25
"""Shorter, finer trajectories release a chain from a region of high curvature."""
MIN_SHORT_TRAJECTORY_FACTOR = 0.2
"""A log-uniform factor above this multiplies the duration, and its square the interval."""
JUMP_PROBABILITIES = (0.2, 0.5)
"""With one region, and with several, between which only jumps move. A jump is cheap."""
MIN_VALLEY_DEPTH = 3.0
"""A trajectory crosses a shallower valley often enough without jumps."""
MAX_REGION_DISTANCE = 8.0
"""In any coordinate's sds. One surrogate and mass matrix fit more distant modes badly."""
MAX_JUMP_MODES = 12
"""Each region needs a warm-up of its own."""
WALKER_COUNT = 4
"""Warm-up chains. Several cover more of an irregular posterior than one does."""
MAX_SHOULDER_COUNT = 3
SHOULDER_POINT_COUNT = 12
"""For each walker. Without them the chains stall on a lighter mode, and the run starts again."""
WARM_UP_FRACTION = 0.15
"""Of the predicted cost of sampling. A better surrogate rarely repays more."""
MAX_WARM_UP_GRADIENTS = 4000
"""Bounds the warm-up on a posterior that no surrogate fits."""
MASS_PRIOR_COUNT = 4
"""The previous mass matrix has the weight of this many points."""
MIN_POINTS_PER_PARAMETER = 12
"""With fewer warm-up draws, their covariance is noisier than the mass matrix is biased."""
SURROGATE_UNIT_COUNT = 32
"""Ridge functions. Half as many leave a third more error with 14 hyperparameters."""
SURROGATE_RIDGE = 0.03
SURROGATE_COUPLING_RIDGE = 0.1
"""The quadratic form has the most coefficients, and overfits first."""
MAX_SURROGATE_VALUES = 30_000
MAX_SURROGATE_ITERATIONS = 400
"""With `MAX_SURROGATE_VALUES`, this bounds a refit's cost, which no solver's speed reduces."""

# The Hamiltonian move of f.

INITIAL_STEP_SIZE = 0.6
"""In radians. The Gaussian part is integrated exactly, so a large step is usually stable."""
MAX_STEP_SIZE = 1.6
"""About π/2: one such step already gives an independent draw of the Gaussian part."""
TARGET_ACCEPTANCE = 0.88
"""High, because a rejection repeats all of f, and a gradient costs less than a factorization."""
TRAJECTORY_HALF_TURNS = 0.61
"""The mean angle over π. Passing a quarter turn offsets the autocorrelation due to rejections."""
MAX_INTEGRATION_STEPS = 48
"""Bounds the cost of a trajectory when the step size has adapted to a very small value."""
WALKER_BURN_IN = 6
"""The moves that decorrelate parallel walkers from their common initial state."""
MAX_WALKER_VALUES = 2**16
"""Bounds walkers × sites, and so the working set of one batched trajectory."""
ANNEALING_WALKER_COUNT = 8
"""Walkers share one factorization, so several reduce the estimate's variance at little cost."""
MODE_JUMPS_PER_DRAW = 2
"""A jump between modes of f can be rejected, so each draw at a fixed θ attempts several."""
MAX_WARM_UP_ATTEMPTS = 100
"""A draw from the Gaussian approximation can have zero likelihood, or lie in another mode."""

# The Student-t sweep.

NOISE_CANDIDATE_COUNT = 6
"""Candidates for the noise parameters need no factorization, so several are evaluated at once."""
UNIMODAL_METROPOLIS_PROBABILITY = 0.15
"""Sweeps mix within a mode. With one mode, the general moves only guard against a missed one."""
UNIMODAL_SWEEP_COUNT = 2
"""Consecutive sweeps share the cost of rebuilding the chain's state."""

# The Gaussian sites.

MAX_EP_SWEEPS = 60
"""EP need not converge: the Metropolis correction makes any sites valid."""
EP_TOLERANCE = 0.03
"""In posterior sds. The default, for results that are regressed on θ or differentiated."""
REFINING_EP_TOLERANCE = 0.1
"""For a result that corrects the regressed sites, or identifies a mode of f."""
SCREENING_EP_TOLERANCE = 0.3
"""For a result that only ranks values of θ."""
MAX_SITE_MISMATCH = 0.3
"""Above this divergence from one EP update, the regressed sites give too inaccurate an evidence."""
ANCHOR_DAMPING = 0.7
"""An anchor's last update needs no factorization. Nothing checks it, so it must not overshoot."""
MAX_ANCHORS_PER_PARAMETER = 50
"""The regression's cost is cubic in the number of anchors."""
MAX_ANCHORS = 800
"""The same limit, for any number of hyperparameters."""
MAX_ANCHOR_DROP = 9.0
"""Plus the dimension of θ. A chain does not visit points further below the maximum log density."""
MIN_LATENT_MODE_PROBABILITY = 0.03
"""A mode of f that is less probable at some θ does not justify an EP evaluation there."""
MAX_SHARED_NOISE_MISMATCH = 1.0
"""Up to this mismatch all θ share the sites' noise, which lets a basis reuse its Gram matrix."""
MAX_SAMPLING_NOISE_MISMATCH = 3.0
"""The same limit for chains, which tolerate more mismatch than EP's evidence does."""
MIN_EXPENSIVE_FLOPS = 1e7
"""Only above this cost per factorization does reusing a Gram matrix repay the extra mismatch."""
SITE_SMOOTHER_CHOICES = ((3.0, 1e-5), (6.0, 1e-7), (1.5, 1e-3))
"""(width, ridge) pairs, from nearly linear to local. Leave-one-out selects among them."""

# The search for modes of θ.

GRADIENT_COST = 3
"""A dense solver's log density and analytic gradient cost about this many log densities."""
MIN_GRADIENT_DIMENSION = 8
"""With fewer hyperparameters and a cheap solver, a batch of finite differences is as fast."""
NEGLIGIBLE_LOG_MASS = 10.0
"""A mode this far below the heaviest is dropped: its Laplace mass is under 0.005% of that one's."""
START_COUNT = 8
"""Optimizations from the prior's bulk. Each costs as much as screening many points."""
MAX_PROXY_SEARCHES = 3
"""If the best mode changes after each of these, the proxy misleads, and EP searches instead."""
MIN_PROXY_GAIN = 1.0
"""A new mode that is heavier by less than this does not justify another search."""
PARALLEL_START_COUNT = 4
"""Concurrent optimizations can each find the same new mode, and repeat its curvature's cost."""
MAX_ROUGH_SEARCH_COST = 24
"""Starts × hyperparameters in a rough fit: an optimization's cost grows with the dimension."""
PEAK_COUNT = 3
"""Only the highest peaks of one set of line scans are optimized, to bound the cost."""
SCANNED_MODE_COUNT = 4
"""Each scanned mode costs one line scan per coordinate."""
MAX_SCANNED_LOG_MASS_GAP = 6.0
"""Lines are scanned only through modes with at least 0.25% of the heaviest one's mass."""
MAX_SIDE_LOBE_GAP = 25.0
"""At the best mode's other hyperparameters, a side lobe with 1% of the mass can be this low."""
MAX_SIDE_LOBE_COUNT = 10
"""Side lobes and aliases that get an optimization of their own. The rest copy the best mode."""
FREQUENCY_COUNT = 16
"""The periodogram only approximates the posterior, so several of its peaks are evaluated."""
FREQUENCY_STEP = 0.15
"""The first step along a frequency, in cycles over the extent. A longer one leaves the peak."""
MAX_COPIED_MODES = 60
"""Each alias becomes a component of the proposal, whose cost is linear in their number."""

# The search for modes of f.

MAX_LATENT_MODES = 12
"""Each mode has its own site regression, and their number can grow exponentially with the rows."""
NEGLIGIBLE_LATENT_LOG_MASS = 6.5
"""A mode of f is dropped below 0.15% of the heaviest one's mass."""
MAX_DROP_AT_PARENT = 9.0
"""A candidate this far below the best mode, before θ is optimized for it, is unlikely to matter."""
MAX_JOINT_SEARCHES = 3
"""Starts that move all of f are expensive, so only the heaviest modes of θ get them."""
PRIOR_START_COUNT = 5
"""Starts drawn from the prior can reach modes that the structured starts do not."""
MAX_SITE_STARTS = 6
"""Each start that moves one site costs an EP run."""
MAX_PEAK_DROP = 9.0
"""A peak of one site's density this far below the current one cannot hold noticeable mass."""
CAVITY_RADIUS = 9.0
"""In cavity sds. An outlier's peak can lie far into the cavity's tail."""
MIN_MODE_SEPARATION = 2.0
"""In pooled sds. If no site differs by more, Hamiltonian moves connect the two solutions."""

# The proposal for θ.

CORE_DOF = 12.0
"""The fitted components have slightly heavier tails than the Laplace approximation."""
TAIL_DOF = 4.0
"""Heavy tails keep importance ratios, and the boundaries between the modes of f, stable."""
MAX_FIT_ROUNDS = 10
"""Bounds the cost of adaptive importance sampling. `Runner` retries with a higher effort."""
MAX_COMPONENTS = 6
"""Each component needs its own effective points, and adds to the cost of every step."""
MIN_SIGNIFICANT_MASS = 0.002
"""A lighter mode gets few of a run's draws, so it does not justify the multimodal settings."""
MULTIMODAL_WEIGHT_POWER = 0.75
"""Tempered weights widen the components over the minor modes and the ridges between modes."""
COVERAGE_FLOPS = 5e8
"""The cost of the search for missed mass. It is affordable for few rows, where it matters most."""
MIN_COVERAGE_POINTS = 900
MAX_COVERAGE_POINTS = 3000
"""Enough to put several points on a ridge that lies two prior sds out in two coordinates."""
MAX_COVERAGE_ROUNDS = 2
"""The second round has more points where the first found mass."""
MAX_COVERED_RATIO = 4.0
"""Where the posterior exceeds the proposal by more, 1% of the mass gets too few visits."""
MAX_MISSED_MASS = 0.002
"""Less mass than this changes no reported quantile by more than its Monte Carlo error."""
MAX_TILT_ANCHORS = 2000
"""The tilt's regression is cubic in its number of points."""
MIN_LOG_TILT = -2.0
"""A bounded tilt preserves the mixture's heavy tails."""
MAX_LOG_TILT = 3.0
"""Rejection sampling from the tilted mixture costs about exp(this) trials per proposal."""
MAX_TILT_AUTOCORRELATION_RATIO = 0.95
"""The tilt adds to the cost of each step, so it must shorten the autocorrelation time by 5%."""

# The run.

EFFORT_LEVELS = (1, 2, 4)
"""Each retry doubles the work of the search and of the fit, so easy posteriors stay cheap."""
MIN_EFFICIENCY = 0.25
"""Effective draws per stored draw. Below it, thinning increases."""
MIN_HOLDING_FLOPS = 1e8
"""Below this, a further draw of f at the same θ costs too much of a step for holding to pay."""
MIN_GAUSSIAN_HOLDING_FLOPS = 8e6
"""The same limit with Gaussian noise, where the draws of f at one θ are a cheap batch."""
MAX_CHEAP_SITE_COUNT = 2000
"""With more, a likelihood that is not Gaussian makes every step and EP sweep costly."""
TARGET_ESS = 1200
"""Where a step is costly, θ is held for several draws, but not so as to fall below this ESS."""
MAX_THINNING = 64
"""Bounds the run time on a posterior where the chains do not mix."""
MAX_THINNING_RATIO = 3
"""Needing this multiple of the predicted autocorrelation time shows a misfitted proposal."""
REFIT_AUTOCORRELATION_TIME = 30.0
"""Above this prediction, a refit with a higher effort costs less than the thinning would."""
MAX_TRAJECTORY_SHORTFALL = 2.5
"""Trajectories that need this many times their predicted steps are refitted to their draws."""
MAX_REFINED_IMPULSES = 0.15
"""If a larger fraction of the moves have impulses, the surrogate's errors are not the cause."""
MAX_AUTOCORRELATION_TIME = 300.0
"""Above this prediction, even `MAX_THINNING` leaves the efficiency below `MIN_EFFICIENCY`."""
MAX_WEIGHT_FRACTION = 0.05
"""One proposal with more of all the importance weight indicates mass that the fit missed."""
MAX_INEFFICIENT_WEIGHT_FRACTION = 0.02
"""The same limit when the chains also mix slowly, which is further evidence of a misfit."""
MIN_MONITORED_MASS = 0.05
"""A lighter mode of f has too few draws for the ESS of its indicator to be informative."""
MAX_RESTART_HINTS = 8
"""Each hint costs an optimization in the next search."""
MIN_FLOPS_PER_THREAD = 8e6
"""Below this many operations a step is mostly Python, and threads contend for the GIL."""
