// Between lines in memory and tiles. Part of kernels.cpp.

template <class Stored, int kParts, bool kStores>
struct Mover : Memory<Stored> {
  using Memory<Stored>::read, Memory<Stored>::write, Memory<Stored>::number;
  static constexpr int64_t kSize = sizeof(Stored), kItem = kParts * kSize;

  static void move(char* tiles, int64_t tile_bytes, const Lines& lines, char* start, int64_t count, Scalar scale) {
    const int64_t full = lines.pitch == kItem ? count / kLanes : 0;
    if (full == 1)
      across(tiles, tile_bytes, lines, start, 1, scale);
    else if (full)
      across(tiles, tile_bytes, lines, start, full, scale);
    const auto one_tile = lines.step == kItem && lines.points * kParts >= kLanes ? along : scattered;
    for (int64_t t = full, first = t * kLanes; first < count; ++t, first += kLanes) {
      const int64_t lanes = count - first < kLanes ? count - first : kLanes;
      one_tile((Real*)(tiles + t * tile_bytes), lines, start + first * lines.pitch, lanes, scale);
    }
  }

  // The lines lie side by side, as they do in a tile.
  static DEVICE void across(char* tiles, int64_t tile_bytes, const Lines& lines, char* row, int64_t count, Scalar scale) {
    const int64_t step = lines.step;
    for (const int32_t *slots = lines.slots, *end = slots + lines.points * kParts; slots < end; slots += kParts, row += step) {
      const int64_t first = slots[0], last = slots[kParts - 1];
      for (int64_t t = 0; t < count; ++t) {
        Real* const tile = (Real*)(tiles + t * tile_bytes);
        char* const at = row + t * kLanes * kItem;
        if constexpr (kParts == 1 && kStores) {
          write(at, tile[first] * scale);
        } else if constexpr (kParts == 1) {
          tile[first] = read(at);
        } else if constexpr (kStores) {
          Real a = tile[first] * scale, b = tile[last] * scale;
          permute<Zip, kLanes>(a, b);
          write(at, a), write(at + kLanes * kSize, b);
        } else {
          Real a = read(at), b = read(at + kLanes * kSize);
          permute<Unzip, kLanes>(a, b);
          tile[first] = a, tile[last] = b;
        }
      }
    }
  }

  // Each line is contiguous. The last square may overlap the one before it, and spare lanes stand on the last line.
  static void along(Real* tile, const Lines& lines, char* start, int64_t lanes, Scalar scale) {
    int64_t rows[kLanes];
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) rows[lane] = (lane < lanes ? lane : lanes - 1) * lines.pitch;
    const int32_t* const slots = lines.slots;
    const int64_t last = lines.points * kParts - kLanes;
    for (int64_t next = 0; next < last + kLanes; next += kLanes) {
      const int64_t first = next < last ? next : last;
      char* const at = start + first * kSize;
      Real v[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) v[i] = kStores ? tile[slots[first + i]] * scale : read(at + rows[i]);
      transpose(v);
      UNROLLED for (int i = kLanes - 1; i >= 0; --i) {  // so that the last line is stored after the spare lanes
        if constexpr (kStores)
          write(at + rows[i], v[i]);
        else
          tile[slots[first + i]] = v[i];
      }
    }
  }

  // Number by number.
  static void scattered(Real* tile, const Lines& lines, char* start, int64_t lanes, Scalar scale) {
    const int32_t* const slots = lines.slots;
    const int64_t points = lines.points, step = lines.step;
    if constexpr (!kStores)
      for (int64_t i = 0; i < points * kParts; ++i) tile[slots[i]] = Real{};
    for (int64_t lane = 0; lane < lanes; ++lane, start += lines.pitch) {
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

template <bool kStores>
void move(char* tiles, int64_t tile_bytes, const Lines& lines, int64_t first, int64_t count, double scale) {
  const auto real = lines.is_single ? Mover<float, 1, kStores>::move : Mover<Scalar, 1, kStores>::move;
  const auto complex = lines.is_single ? Mover<float, 2, kStores>::move : Mover<Scalar, 2, kStores>::move;
  (lines.is_complex ? complex : real)(tiles, tile_bytes, lines, lines.start + first * lines.pitch, count, scale);
}
