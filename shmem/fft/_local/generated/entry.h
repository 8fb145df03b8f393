// The entry point. The generator defines its name, its launch bounds and its body.

// The tables are parameters, so that compilers know that no store changes them.
DEVICE void run(const Launch& launch, const Complex* __restrict__ constants, const Route* __restrict__ routes,
                const Index* __restrict__ bases) {
  BODY({launch.result, launch.source, constants, {routes, bases, launch.routes.base_step}}, launch);
}

extern "C" __global__ void __launch_bounds__(BOUNDS) ENTRY(const Launch launch) {
  take_turn();
  if (may_run(launch.verdict)) run(launch, launch.constants, launch.routes.table, launch.routes.bases);
}
