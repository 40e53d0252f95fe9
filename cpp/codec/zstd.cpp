#include "codec/zstd.h"

#include <algorithm>
#include <stdexcept>

#include "codec/colours.h"
#include "simd.h"

namespace replaybank::zstd {
namespace {

constexpr Index GROUP_BYTES = 256 << 10;
constexpr Index SLOT_BITS = 11;

bool index_colours(Index filter, std::span<const Byte> frame, Byte* filtered) {
    const Index pixels = std::ssize(frame) / 3;
    const Index step = filter == PLANE_PALETTE ? 1 : 3;
    const Index apart = filter == PLANE_PALETTE ? pixels : 1;
    std::vector<Index> table(1 << SLOT_BITS, NONE);  // An entry is a colour, and then its place.
    Index used = 0;
    clear_bytes(filtered, 3 * COLOURS);
    for (Index pixel = 0; pixel < pixels; ++pixel) {
        const Byte* channels = &frame[pixel * step];
        const std::uint32_t colour = channels[0] | channels[apart] << 8 | channels[2 * apart] << 16;
        Index slot = (colour * 0x9E3779B1) >> (32 - SLOT_BITS);
        while (table[slot] != NONE && table[slot] >> 8 != colour) {
            slot = (slot + 1) % (1 << SLOT_BITS);
        }
        if (table[slot] == NONE) {
            if (used == COLOURS) {
                return false;
            }
            copy_bytes(filtered + 3 * used, &colour, 3);
            table[slot] = Index{colour} << 8 | used++;
        }
        filtered[3 * COLOURS + pixel] = static_cast<Byte>(table[slot]);
    }
    return true;
}

// Each colour is moved as four bytes, of which the next pixel writes over the last.
void paint_pixels(const Byte* palette, const Byte* places, Index count, Byte* pixels) {
    for (Index pixel = 0; pixel + 1 < count; ++pixel) {
        store(pixels + 3 * pixel, load<std::uint32_t>(palette + 3 * Index{places[pixel]}));
    }
    copy_bytes(pixels + 3 * (count - 1), palette + 3 * Index{places[count - 1]}, 3);
}

void paint_planes(const Byte* palette, const Byte* places, Index count, Byte* planes) {
    constexpr Index STRIP = 16 * simd::WIDTH;
    Index at = 0;
    for (; at + STRIP <= count; at += STRIP) {
        Byte pixels[3 * STRIP];
        paint_pixels(palette, places + at, STRIP, pixels);
        for (Index offset = 0; offset < STRIP; offset += simd::WIDTH) {
            simd::separate_channels(planes + at + offset, count, pixels + 3 * offset);
        }
    }
    for (; at < count; ++at) {
        for (Index channel = 0; channel < 3; ++channel) {
            planes[channel * count + at] = palette[3 * Index{places[at]} + channel];
        }
    }
}

void add_from_left(std::span<Byte> frame) {
    Byte total = 0;
    Index at = 0;
    for (; at + simd::WIDTH <= std::ssize(frame); at += simd::WIDTH) {
        const simd::Bytes sums = simd::running_sums(load<simd::Bytes>(&frame[at]));
        store(&frame[at], sums + total);
        total += sums[simd::WIDTH - 1];
    }
    for (; at < std::ssize(frame); ++at) {
        total += frame[at];
        frame[at] = total;
    }
}

void add_row(Byte* __restrict row, const Byte* __restrict above, Index width) {
    for (Index at = 0; at < width; ++at) {
        row[at] += above[at];
    }
}

void subtract(const Byte* __restrict frame, Index size, Index distance, Byte* __restrict differences) {
    copy_bytes(differences, frame, distance);
    for (Index at = distance; at < size; ++at) {
        differences[at] = frame[at] - frame[at - distance];
    }
}

// What a record decompresses to. Where that varies, it is read from the header of RFC 8878, section 3.1.1.1.
Index unpacked_size(std::span<const Byte> record, Index frame_size) {
    const Index most = filtered_size(record[0], frame_size);
    if (record[0] < EDGES) {
        return most;
    }
    Byte header[18] = {};
    copy_bytes(header, record.data() + 1, std::min(std::ssize(record) - 1, std::ssize(header)));
    const Byte descriptor = header[4];
    const Index window_bytes = (descriptor & 32) == 0 ? 1 : 0;
    const Index dictionary_bytes = (1 << (descriptor & 3)) / 2;
    const Index size_bytes = 1 << (descriptor >> 6);
    Word size = 0;
    copy_bytes(&size, header + 5 + window_bytes + dictionary_bytes, size_bytes);
    return static_cast<Index>(std::min<Word>(size_bytes == 2 ? size + 256 : size, most));
}

}  // namespace

Index apply_filter(Index filter, std::span<const Byte> frame, Index width, Byte* filtered) {
    if (filter >= EDGES) {
        return edges::apply(filter - EDGES, frame, filtered);
    }
    if (filter >= PLANE_PALETTE) {
        return index_colours(filter, frame, filtered) ? filtered_size(filter, std::ssize(frame)) : NONE;
    }
    const Index size = std::ssize(frame);
    const Index distances[3] = {size, 1, width};
    const Scratch<Byte> differences(filter >= RGB ? size : 0);
    subtract(frame.data(), size, distances[filter % RGB], filter >= RGB ? differences.data() : filtered);
    if (filter >= RGB) {
        colours::to_pixels(differences.data(), size, filtered);
    }
    return size;
}

bool is_filtered(Index filter, std::span<const Byte> filtered, Index frame_size) {
    return filter >= EDGES ? edges::is_whole(filter - EDGES, filtered, frame_size)
                           : std::ssize(filtered) == filtered_size(filter, frame_size);
}

void undo_filter(Index filter, std::span<const Byte> filtered, Index width, std::span<Byte> frame) {
    const Index size = std::ssize(frame);
    if (!is_filtered(filter, filtered, size)) {
        throw std::invalid_argument("A stored frame is damaged: it does not have the size that it should.");
    }
    if (filter >= EDGES) {
        return edges::undo(filter - EDGES, filtered, frame);
    }
    const Byte* bytes = filtered.data();
    if (filter == PLANE_PALETTE) {
        paint_planes(bytes, bytes + 3 * COLOURS, size / 3, frame.data());
    } else if (filter == PIXEL_PALETTE) {
        paint_pixels(bytes, bytes + 3 * COLOURS, size / 3, frame.data());
    } else if (filter >= RGB) {
        colours::to_planes(bytes, size, frame.data());
    } else {
        copy_bytes(frame.data(), bytes, size);
    }
    if (filter % RGB == LEFT) {
        add_from_left(frame);
    } else if (filter % RGB == ABOVE) {
        for (Index at = width; at < size; at += width) {
            add_row(&frame[at], &frame[at - width], width);
        }
    }
}

void Batch::add(const Request& request) {
    const auto serve = [&](const RecordLog& log, WantedFrame wanted) {
        const auto record = log.record(wanted.lane, wanted.frame);
        const std::span target(wanted.target, wanted.target + log.frame_size());
        if (record.size() == target.size()) {
            std::copy(record.begin(), record.end(), target.begin());
        } else if (wanted.twin != nullptr) {
            twins_.push_back({wanted.twin, target});
        } else {
            if (groups_.empty() || groups_.back().work >= GROUP_BYTES) {
                groups_.emplace_back();
            }
            Group& group = groups_.back();
            group.frames.push_back({record, unpacked_size(record, log.frame_size()), log.width, target});
            group.work += zstd::filtered_size(record[0], log.frame_size());
            group.packed_size += std::ssize(record) - 1;
            group.filtered_size += group.frames.back().filtered_size;
        }
    };
    for (Index turn = 0; turn < std::ssize(request.order); ++turn) {
        for_each_frame<RecordLog>(request, Codec::zstd, turn, serve);
    }
}

void Batch::gather(Index group, Byte* packed) const {
    for (const Frame& frame : groups_.at(group).frames) {
        packed = std::copy(frame.record.begin() + 1, frame.record.end(), packed);
    }
}

void Batch::finish_group(Index group, const Byte* filtered) const {
    for (const Frame& frame : groups_.at(group).frames) {
        undo_filter(frame.record[0], {filtered, filtered + frame.filtered_size}, frame.width, frame.target);
        filtered += frame.filtered_size;
    }
}

void Batch::copy_twins() const {
    for (const Twin& twin : twins_) {
        copy_bytes(twin.target.data(), twin.source, std::ssize(twin.target));
    }
}

}  // namespace replaybank::zstd
