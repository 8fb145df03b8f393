// Adds boxes, which lie one after the other in `received`, to the cells of an array. Needs the macros NUMBER and AXES.
//
// Boxes overlap at edges and corners. There is a thread for each received number, and that of the first box to cover
// a cell adds all boxes to it, in their order. So there are no atomics, and the bits never vary.

typedef long long Index;

struct Box {
  Index start;  // in `received`
  Index corner[AXES], extent[AXES];
};

// Where a cell's number lies in `received`, or -1 if the box does not cover it.
__device__ inline Index find(const Box& box, const Index* cell) {
  Index at = 0;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const Index index = cell[axis] - box.corner[axis];
    if (index < 0 || index >= box.extent[axis]) return -1;
    at = at * box.extent[axis] + index;
  }
  return box.start + at;
}

// `table` has the array's strides in bytes, and then the boxes.
extern "C" __global__ void add_ghosts(char* array, const NUMBER* __restrict__ received, const Index* __restrict__ table,
                                      Index box_count, Index total) {
  const Box* const boxes = reinterpret_cast<const Box*>(table + AXES);
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= total) return;

  Index own = 0;
  for (Index end = box_count; end - own > 1;) {
    const Index middle = (own + end) / 2;
    (boxes[middle].start <= i ? own : end) = middle;
  }
  Index cell[AXES], rest = i - boxes[own].start;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const Index outer = rest / boxes[own].extent[axis];
    cell[axis] = boxes[own].corner[axis] + rest - outer * boxes[own].extent[axis];
    array += cell[axis] * table[axis];
    rest = outer;
  }
  for (Index b = 0; b < own; ++b)
    if (find(boxes[b], cell) >= 0) return;

  NUMBER sum = *reinterpret_cast<NUMBER*>(array) + received[i];
  for (Index b = own + 1; b < box_count; ++b) {
    const Index at = find(boxes[b], cell);
    if (at >= 0) sum += received[at];
  }
  *reinterpret_cast<NUMBER*>(array) = sum;
}
