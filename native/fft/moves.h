// Between lines in memory and tiles. Part of kernels.cpp.

template <class Stored, int kParts, bool kStores>
struct Mover : Memory<Stored> {
  using Memory<Stored>::read, Memory<Stored>::write, Memory<Stored>::number;
  static constexpr int64_t kSize = sizeof(Stored), kItem = kParts * kSize;

  static void move(char* tiles, int64_t tile_bytes, Lines lines, Scalar scale) {
    const int64_t count = lines.count, full = lines.pitch == kItem ? count / kLanes : 0;
    if (full == 1)
      across(tiles, tile_bytes, 1, lines, scale);
    else if (full)
      across(tiles, tile_bytes, full, lines, scale);
    const bool is_contiguous = lines.step == kItem && lines.points * kParts >= kLanes;
    char* const start = lines.start;
    for (int64_t t = full; t * kLanes < count; ++t) {
      lines.start = start + t * kLanes * lines.pitch;
      lines.count = count - t * kLanes < kLanes ? count - t * kLanes : kLanes;
      (is_contiguous ? along : scattered)((Real*)(tiles + t * tile_bytes), lines, scale);
    }
  }

  // The lines lie side by side, as they do in a tile.
  static DEVICE void across(char* tiles, int64_t tile_bytes, int64_t count, Lines lines, Scalar scale) {
    for (int64_t i = 0; i < lines.points; ++i) {
      const int64_t first = lines.slots[i * kParts], last = lines.slots[i * kParts + kParts - 1];
      for (int64_t t = 0; t < count; ++t) {
        Real* const tile = (Real*)(tiles + t * tile_bytes);
        char* const at = lines.start + i * lines.step + t * kLanes * kItem;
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

  // Each line is contiguous. The last square may overlap the one before it, and spare lanes repeat the last line.
  static void along(Real* tile, Lines lines, Scalar scale) {
    int64_t rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = (lane < lines.count ? lane : lines.count - 1) * lines.pitch;
    const int64_t last = lines.points * kParts - kLanes;
    for (int64_t next = 0; next < last + kLanes; next += kLanes) {
      const int64_t first = next < last ? next : last;
      const int32_t* const slots = lines.slots + first;
      char* const at = lines.start + first * kSize;
      Real v[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) v[i] = kStores ? tile[slots[i]] * scale : read(at + rows[i]);
      transpose(v);
      UNROLLED for (int i = kLanes - 1; i >= 0; --i) {  // so that the last line is stored after the spare lanes
        if constexpr (kStores)
          write(at + rows[i], v[i]);
        else
          tile[slots[i]] = v[i];
      }
    }
  }

  static void scattered(Real* tile, Lines lines, Scalar scale) {
    for (int64_t i = 0; i < lines.points; ++i) {
      for (int part = 0; part < kParts; ++part) {
        Real& slot = tile[lines.slots[i * kParts + part]];
        char* const at = lines.start + i * lines.step + part * kSize;
        if constexpr (!kStores) slot = Real{};
        for (int64_t lane = 0; lane < lines.count; ++lane) {
          if constexpr (kStores)
            number(at + lane * lines.pitch) = slot[lane] * scale;
          else
            slot[lane] = number(at + lane * lines.pitch);
        }
      }
    }
  }
};

template <bool kStores>
void move(char* tiles, int64_t tile_bytes, const Lines& lines, Scalar scale) {
  if (lines.is_single)
    (lines.is_complex ? Mover<float, 2, kStores>::move : Mover<float, 1, kStores>::move)(tiles, tile_bytes, lines, scale);
  else
    (lines.is_complex ? Mover<Scalar, 2, kStores>::move : Mover<Scalar, 1, kStores>::move)(tiles, tile_bytes, lines, scale);
}

void load(char* tiles, int64_t tile_bytes, const Lines& from) { move<false>(tiles, tile_bytes, from, 1); }

void store(const char* tiles, int64_t tile_bytes, const Lines& to, double scale) {
  move<true>(const_cast<char*>(tiles), tile_bytes, to, scale);
}
