"""rejax, which compiles gymnax's CartPole into its loop, and runs only such JAX envs."""

import time

import jax
import rejax
import work

case, options = work.options()


def new_ppo(**settings):
    ppo = rejax.PPO.create(
        env="CartPole-v1", agent_kwargs={"activation": "tanh"}, ent_coef=0.0, **settings
    )
    return ppo, jax.jit(ppo.init_state)(jax.random.PRNGKey(options["seed"]))


def compiled_iterations(ppo, count):
    return jax.jit(
        lambda state: jax.lax.fori_loop(0, count, lambda _, x: ppo.train_iteration(x), state)
    )


if case == "solve":  # with our preset's settings
    ppo, state = new_ppo(
        num_envs=64,
        num_steps=32,
        num_epochs=8,
        num_minibatches=4,
        learning_rate=2e-3,
        gae_lambda=0.9,
        max_grad_norm=0.5,
    )
    # It keeps no returns while it trains, so fresh episodes judge it. That asks for less: ours
    # are of the last hundred in training, which lag behind the policy.
    train = compiled_iterations(ppo, 4)
    score = jax.jit(lambda state: ppo.eval_callback(ppo, state, state.rng)[1])
    while not (solved := work.is_solved(score(state).tolist())) and state.global_step < 300_000:
        state = train(state)
    work.report(reached=solved, steps=int(state.global_step))
else:
    _, envs, steps, minibatches, epochs, iterations = work.CONTROL[case]
    ppo, state = new_ppo(
        num_envs=envs,
        num_steps=steps,
        num_epochs=epochs,
        num_minibatches=minibatches,
        learning_rate=2.5e-4,
    )
    state = compiled_iterations(ppo, work.WARM_UP)(state)
    train = compiled_iterations(ppo, iterations).lower(state).compile()
    jax.block_until_ready(state)
    started = time.perf_counter()
    jax.block_until_ready(train(state))
    work.report(seconds=(time.perf_counter() - started) / (iterations * envs * steps))
