// Moves boxes of several arrays' fields to and from a buffer. Needs the macros NUMBER, AXES and ARRAYS.
//
// The buffer has box after box, and in each of them field after field. There is a thread for each of its numbers.

typedef long long Index;

// Counts the numbers of one field.
struct Box {
  Index start;  // among the boxes of this launch
  Index at;     // among those of the buffer
  Index corner[AXES], extent[AXES];
};

struct Launch {
  NUMBER* buffer;
  const Box* boxes;
  // A row for each array: the strides of a field in bytes, then the length and stride of each leading axis, last first.
  const Index* rows;
  Index box_count, leading_axes;
  Index per_field, total;  // numbers in the boxes: of one field, and of this launch's
  Index field_count;       // in the buffer
  char* arrays[ARRAYS];
  Index first_fields[ARRAYS];
};

// A thread's number: whose it is, and where it lies on both sides.
struct Number {
  Index field, box, cell[AXES];
  NUMBER *in_array, *in_buffer;
};

// Where the box has that cell in the buffer, or null if it does not cover it.
__device__ __forceinline__ NUMBER* find(const Launch& launch, const Box& box, const Number& number) {
  Index at = number.field;
#pragma unroll
  for (int axis = 0; axis < AXES; ++axis) {
    const Index index = number.cell[axis] - box.corner[axis];
    if (index < 0 || index >= box.extent[axis]) return nullptr;
    at = at * box.extent[axis] + index;
  }
  return launch.buffer + box.at * launch.field_count + at;
}

// False for a thread beyond the last number.
__device__ __forceinline__ bool locate(const Launch& launch, Number& number) {
  Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= launch.total) return false;
  Index rest = i / launch.per_field;
  i -= rest * launch.per_field;
  number.field = launch.first_fields[0] + rest;

  // Unrolled, since an argument that is indexed at run time may be copied to local memory.
  char* address = launch.arrays[0];
  int array = 0;
#pragma unroll
  for (int k = 1; k < ARRAYS; ++k)
    if (number.field >= launch.first_fields[k])
      array = k, address = launch.arrays[k], rest = number.field - launch.first_fields[k];
  const Index* const row = launch.rows + array * (AXES + 2 * launch.leading_axes);
  for (const Index* axis = row + AXES; rest; axis += 2) {
    const Index outer = rest / axis[0];
    address += (rest - outer * axis[0]) * axis[1];
    rest = outer;
  }

  Index own = 0;
  for (Index end = launch.box_count; end - own > 1;) {
    const Index middle = (own + end) / 2;
    if (launch.boxes[middle].start <= i)
      own = middle;
    else
      end = middle;
  }
  const Box& box = launch.boxes[number.box = own];
  rest = i - box.start;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const Index outer = axis ? rest / box.extent[axis] : 0;
    number.cell[axis] = box.corner[axis] + rest - outer * box.extent[axis];
    address += number.cell[axis] * row[axis];
    rest = outer;
  }
  number.in_array = reinterpret_cast<NUMBER*>(address);
  number.in_buffer = find(launch, box, number);
  return true;
}

extern "C" __global__ void pack_boxes(const Launch launch) {
  Number number;
  if (locate(launch, number)) *number.in_buffer = *number.in_array;
}

// After a failed verdict, or a wait that gave up, the buffer still has an earlier call's cells.
extern "C" __global__ void unpack_boxes(const Launch launch, const unsigned* verdict) {
  const bool failed = verdict && (verdict[0] | verdict[1]);
  Number number;
  if (locate(launch, number) && !failed) *number.in_array = *number.in_buffer;
}

// Boxes overlap at edges and corners. The thread of the first box to cover a cell adds all boxes to it, in their
// order. So there are no atomics, and the bits never vary.
extern "C" __global__ void add_boxes(const Launch launch) {
  Number number;
  if (!locate(launch, number)) return;
  for (Index b = 0; b < number.box; ++b)
    if (find(launch, launch.boxes[b], number)) return;

  NUMBER sum = *number.in_array + *number.in_buffer;
  for (Index b = number.box + 1; b < launch.box_count; ++b)
    if (const NUMBER* other = find(launch, launch.boxes[b], number)) sum += *other;
  *number.in_array = sum;
}
