// Between lines in memory and tiles. Part of kernels.cpp.

template <class Stored, int kParts>
struct Mover : Memory<Stored> {
  using Memory<Stored>::read, Memory<Stored>::write, Memory<Stored>::number;
  static constexpr int64_t kSize = sizeof(Stored), kItem = kParts * kSize, kRowBytes = kLanes * kItem;

  static DEVICE Complex read_complex(const char* at) {
    Complex v{read(at), read(at + kLanes * kSize)};
    permute<Unzip, kNarrow>(v.re, v.im);
    return v;
  }

  static DEVICE void write_complex(char* at, Complex v) {
    permute<Zip, kNarrow>(v.re, v.im);
    write(at, v.re), write(at + kLanes * kSize, v.im);
  }

  template <bool kStores>
  static void plain_rows(char* tiles, int64_t apart, int64_t count, const Rows& rows, Scalar scale) {
    const int32_t* slots = rows.slots + rows.first * kParts;
    const int64_t offset = rows.offset;
    for (char *const *start = rows.starts, *const *end = start + rows.count; start < end; ++start, slots += kParts) {
      Real *re = (Real*)tiles + slots[0], *im = (Real*)tiles + slots[kParts - 1];
      for (char *at = *start + offset, *stop = at + count * kRowBytes; at < stop; at += kRowBytes) {
        if constexpr (kParts == 1 && kStores) {
          write(at, shuffle<LaneOfLine>(*re, *re, Lanes()) * scale);
        } else if constexpr (kParts == 1) {
          *re = shuffle<LineInLane>(read(at), Real{}, Lanes());
        } else if constexpr (kStores) {
          write_complex(at, {*re * scale, *im * scale});
        } else {
          const Complex v = read_complex(at);
          *re = v.re, *im = v.im;
        }
        re += apart / kVectorBytes, im += apart / kVectorBytes;
      }
    }
  }

  // The first step of a transform has no twiddles, and the last has different ones for each butterfly.
  template <int kRadix, bool kStores>
  static OUT_OF_LINE void butterfly_rows(char* tiles, int64_t apart, int64_t count, const Rows& rows,
                                         [[maybe_unused]] Scalar scale, Lookahead& lookahead) {
    const TileStep step = *rows.step;
    const int64_t offset = rows.offset, end = (rows.first + rows.count) / kRadix;
    char* const* starts = rows.starts;
    Fetcher fetcher(lookahead, kRadix);
    for (int64_t b = rows.first / kRadix; b < end; ++b, starts += kRadix) {
      Real* first = (Real*)tiles + step.slots[b];
      for (int64_t at = offset; at < offset + count * kRowBytes; at += kRowBytes, first += apart / kVectorBytes) {
        if constexpr (kStores) {
          butterfly<kRadix, true>(
              (const Scalar*)step.weights + b * 2 * (kRadix - 1), [&](int r) { return get(first + r * step.stride); },
              [&](int r, Complex value) { write_complex(starts[r] + at, value * broadcast(scale)); });
        } else {
          butterfly<kRadix, false>(
              nullptr, [&](int r) { return read_complex(starts[r] + at); },
              [&](int r, Complex value) { put(first + r * step.stride, value); });
        }
        fetcher.fetch();
      }
    }
  }

  // Each line is contiguous. The last square may overlap the one before it, and spare lanes stand on the last line.
  template <bool kStores>
  static void contiguous_lines(Real* tile, const Lines& lines, char* start, int64_t count, Scalar scale) {
    int64_t offsets[kLanes];
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = (count == kLanes ? LineInLane::of(lane)
                                                                        : lane < count  ? lane
                                                                                        : count - 1) *
                                                                       lines.pitch;
    const int32_t* const slots = lines.slots;
    const int64_t last = lines.points * kParts - kLanes;
    for (int64_t next = 0; next < last + kLanes; next += kLanes) {
      const int64_t first = next < last ? next : last;
      char* const at = start + first * kSize;
      Real v[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) v[i] = kStores ? tile[slots[first + i]] * scale : read(at + offsets[i]);
      transpose(v);
      UNROLLED for (int i = kLanes - 1; i >= 0; --i) {  // so that the last line is stored after the spare lanes
        if constexpr (kStores)
          write(at + offsets[i], v[i]);
        else
          tile[slots[first + i]] = v[i];
      }
    }
  }

  // Number by number.
  template <bool kStores>
  static void scattered_lines(Real* tile, const Lines& lines, char* start, int64_t count, Scalar scale) {
    const int32_t* const slots = lines.slots;
    const int64_t points = lines.points, step = lines.step;
    if constexpr (!kStores)
      for (int64_t i = 0; i < points * kParts; ++i) tile[slots[i]] = Real{};
    for (int line = 0; line < count; ++line, start += lines.pitch) {
      const int lane = count == kLanes ? LaneOfLine::of(line) : line;
      for (int64_t i = 0; i < points; ++i) {
        UNROLLED for (int part = 0; part < kParts; ++part) {
          Real& slot = tile[slots[i * kParts + part]];
          if constexpr (kStores)
            number(start + i * step + part * kSize) = slot[lane] * scale;
          else
            slot[lane] = number(start + i * step + part * kSize);
        }
      }
    }
  }
};

template <class Use>
DEVICE void with_mover(Element element, Use use) {
  if (element.is_single)
    element.is_complex ? use(Mover<float, 2>()) : use(Mover<float, 1>());
  else
    element.is_complex ? use(Mover<Scalar, 2>()) : use(Mover<Scalar, 1>());
}

template <bool kStores>
void move_lines(char* tile, const Lines& lines, int64_t first, int64_t count, double scale) {
  with_mover(lines.element, [&](auto mover) {
    char* const start = lines.start + first * lines.pitch;
    if (lines.step == mover.kItem && lines.points * mover.kItem >= kLanes * mover.kSize)
      mover.template contiguous_lines<kStores>((Real*)tile, lines, start, count, scale);
    else
      mover.template scattered_lines<kStores>((Real*)tile, lines, start, count, scale);
  });
}

template <bool kStores>
void move_rows(char* tiles, int64_t apart, int64_t count, const Rows& rows, double scale, Lookahead& lookahead) {
  if (rows.step) {
    with_radix(rows.step->radix, [&](auto radix) {
      Mover<Scalar, 2>::butterfly_rows<radix, kStores>(tiles, apart, count, rows, scale, lookahead);
    });
  } else {
    with_mover(rows.element, [&](auto mover) { mover.template plain_rows<kStores>(tiles, apart, count, rows, scale); });
  }
}
