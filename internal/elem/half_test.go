package elem

import (
	"math"
	"math/rand/v2"
	"testing"

	"github.com/x448/float16"
)

func TestFloat16MatchesOracle(t *testing.T) {
	for b := range 1 << 16 {
		got, want := Float16Value(uint16(b)), float16.Frombits(uint16(b)).Float32()
		if math.Float32bits(got) != math.Float32bits(want) && (got == got || want == want) {
			t.Fatalf("Float16Value(%#x) = %g, want %g", b, got, want)
		}
	}
	random := rand.New(rand.NewPCG(1, 2))
	for high := range uint32(1 << 20) {
		for _, low := range []uint32{0, 1, 0xFFF, random.Uint32N(0x1000)} {
			f := math.Float32frombits(high<<12 | low)
			want := float16.Fromfloat32(f).Bits()
			if f != f {
				want = NaN16
			}
			if got := Float16Bits(f); got != want {
				t.Fatalf("Float16Bits(%g) = %#x, want %#x", f, got, want)
			}
		}
	}
}

// TestRounding checks each pair of neighbouring finite values: both survive a round trip, and what
// lies between them goes to the nearer one, or from the middle to the even one.
func TestRounding(t *testing.T) {
	for _, format := range []struct {
		name          string
		largest, sign int
		bits          func(float32) int
		value         func(int) float32
	}{
		{"bfloat16", 0x7F7F, 0x8000, func(f float32) int { return int(BFloat16Bits(f)) }, func(b int) float32 { return BFloat16Value(uint16(b)) }},
		{"e4m3", 0x7E, 0x80, func(f float32) int { return int(Float8E4M3Bits(f)) }, func(b int) float32 { return Float8E4M3Value(uint8(b)) }},
		{"e5m2", 0x7B, 0x80, func(f float32) int { return int(Float8E5M2Bits(f)) }, func(b int) float32 { return Float8E5M2Value(uint8(b)) }},
	} {
		for b := range format.largest {
			low, high := format.value(b), format.value(b+1)
			middle := float32((float64(low) + float64(high)) / 2)
			for f, want := range map[float32]int{
				low: b, math.Nextafter32(middle, low): b, middle: b + b&1, math.Nextafter32(middle, high): b + 1, high: b + 1,
			} {
				if got, negative := format.bits(f), format.bits(-f); got != want || negative != want|format.sign {
					t.Fatalf("%s: ±%g gives %#x and %#x, want magnitude %#x", format.name, f, got, negative, want)
				}
			}
		}
	}
}

func TestLimits(t *testing.T) {
	inf, nan := float32(math.Inf(1)), math.Float32frombits(0xFFFF_FFFF)
	for _, c := range []struct {
		f          float32
		bf16       uint16
		e4m3, e5m2 uint8
	}{
		{1, 0x3F80, 0x38, 0x3C},
		{0x1p-9, 0x3B00, 0x01, 0x18},
		{448, 0x43E0, 0x7E, 0x5F},
		{57344, 0x4760, 0x7E, 0x7B},
		{61440, 0x4770, 0x7E, 0x7C},
		{math.MaxFloat32, 0x7F80, 0x7E, 0x7C},
		{-inf, 0xFF80, 0xFE, 0xFC},
		{nan, NaNB16, NaNFloat8, NaNFloat8},
	} {
		if b, e4, e5 := BFloat16Bits(c.f), Float8E4M3Bits(c.f), Float8E5M2Bits(c.f); b != c.bf16 || e4 != c.e4m3 || e5 != c.e5m2 {
			t.Errorf("%g gives %#x %#x %#x, want %#x %#x %#x", c.f, b, e4, e5, c.bf16, c.e4m3, c.e5m2)
		}
	}
	if a, b := Float8E4M3Value(0xFF), Float8E5M2Value(0x7D); a == a || b == b {
		t.Errorf("NaNs read as %g and %g", a, b)
	}
}
