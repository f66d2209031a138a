package bench

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"regexp"
	"strconv"
	"strings"
)

// A Size is a number of bytes. As text it reads 8, 64K, 1M or 1.5G, in powers of 1024.
type Size int

// Common sizes.
const (
	KiB Size = 1 << (10 * (iota + 1))
	MiB
	GiB

	largestSize = 1024 * GiB
)

var (
	sizeSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?$`)
	sizeUnits  = map[string]Size{"": 1, "K": KiB, "M": MiB, "G": GiB, "T": 1024 * GiB}
)

// UnmarshalText reads a size.
func (s *Size) UnmarshalText(text []byte) error {
	parts := sizeSyntax.FindStringSubmatch(strings.ToUpper(strings.TrimSpace(string(text))))
	if parts == nil {
		return fmt.Errorf("%q is not a size; write it like 8, 64K or 1M", text)
	}
	number, err := strconv.ParseFloat(parts[1], 64)
	bytes := number * float64(sizeUnits[parts[2]])
	switch {
	case err != nil || bytes > float64(largestSize):
		return fmt.Errorf("%s is more than the largest size, %v", text, largestSize)
	case bytes != math.Trunc(bytes):
		return fmt.Errorf("%s is not a whole number of bytes", text)
	}
	*s = Size(bytes)
	return nil
}

func (s Size) String() string {
	for _, unit := range []string{"G", "M", "K"} {
		if n := sizeUnits[unit]; s >= n && s%n == 0 {
			return fmt.Sprintf("%d %siB", s/n, unit)
		}
	}
	return fmt.Sprintf("%d B", int(s))
}

// sizes returns the sizes of a sweep. The arguments stand in for what cfg leaves open.
func (cfg Config) sizes(first, last Size, factor int) []Size {
	if cfg.Min != nil {
		first, last = *cfg.Min, max(last, *cfg.Min)
	}
	if cfg.Max != nil {
		first, last = min(first, *cfg.Max), *cfg.Max
	}
	step := Size(cmp.Or(cfg.Factor, factor))
	sizes := []Size{first}
	for s := first; s < last && s <= last/step; {
		s = max(s*step, 1)
		sizes = append(sizes, s)
	}
	return sizes
}

func (cfg Config) checkSizes(local int) error {
	if cfg.Factor < 0 || cfg.Factor == 1 {
		return fmt.Errorf("-f is %d, but must be at least 2", cfg.Factor)
	}
	if cfg.Min != nil && cfg.Max != nil && *cfg.Min > *cfg.Max {
		return fmt.Errorf("-b (%v) is more than -e (%v)", *cfg.Min, *cfg.Max)
	}
	largest := cmp.Or(cfg.Max, cfg.Min)
	if have := Kilobytes("/proc/meminfo", "MemTotal"); largest != nil && have > 0 && *largest > have/Size(2*local) {
		return fmt.Errorf("%d ranks with two buffers of %v each need more than this host's %d MiB; lower -e or -n",
			local, *largest, have/MiB)
	}
	return nil
}

// Kilobytes returns the value of a line like "MemTotal: 1024 kB" in a file of /proc, or 0.
func Kilobytes(path, key string) Size {
	text, _ := os.ReadFile(path) // a system without /proc has no such line
	for line := range strings.Lines(string(text)) {
		var n int
		if _, err := fmt.Sscanf(line, key+": %d kB", &n); err == nil {
			return Size(n) * KiB
		}
	}
	return 0
}
