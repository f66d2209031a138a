package table

import (
	"errors"
	"fmt"
	"math"
)

// MaxWidth is the length of the longest row.
const MaxWidth = 1 << 16

// maxPushes bounds Admit and Evict, whose counters have 32 bits.
const maxPushes = 1 << 30

// Config describes a table.
type Config struct {
	Width   int     `json:"width"`
	Seed    uint64  `json:"seed"`
	Uniform float64 `json:"uniform"` // a new row is uniform between this and its negative,
	Normal  float64 `json:"normal"`  // or normal with this deviation
	Admit   int     `json:"admit"`   // an id gets a row once it has been pushed so many times
	Evict   int     `json:"evict"`   // and loses it after so many pushes without it; 0 is never
	Limit   int     `json:"limit"`   // bytes; 0 is as many as the host has
}

// Check returns what is wrong with c, or nil.
func (c Config) Check() error {
	switch {
	case c.Width < 1 || c.Width > MaxWidth:
		return fmt.Errorf("the table's Width is %d, and must be 1 to %d", c.Width, MaxWidth)
	case !(c.Uniform >= 0 && c.Normal >= 0 && c.Uniform+c.Normal <= 1e30):
		return fmt.Errorf("the table's Uniform is %v and its Normal %v; both must be 0 to 1e30", c.Uniform, c.Normal)
	case c.Uniform > 0 && c.Normal > 0:
		return errors.New("the table has both Uniform and Normal; set one")
	case min(c.Admit, c.Evict) < 0 || max(c.Admit, c.Evict) > maxPushes:
		return fmt.Errorf("the table's Admit is %d and its Evict %d; both must be 0 to %d", c.Admit, c.Evict, maxPushes)
	case c.Limit < 0:
		return fmt.Errorf("the table's Limit is %d, and cannot be negative", c.Limit)
	}
	return nil
}

// first writes the first value of id's row, which depends on nothing but c and id.
func (c *Config) first(row []float32, id uint64) {
	if c.Uniform == 0 && c.Normal == 0 {
		clear(row)
		return
	}
	const golden = 0x9E3779B97F4A7C15
	state := Mix(Mix(c.Seed+golden) ^ id)
	for i := 0; i < len(row); i += 2 {
		state += golden
		random := Mix(state)
		a, b := (float64(random>>32)+0.5)/(1<<32), (float64(uint32(random))+0.5)/(1<<32)
		if c.Normal > 0 { // Box and Muller's transform
			radius := c.Normal * math.Sqrt(-2*math.Log(a))
			sin, cos := math.Sincos(2 * math.Pi * b)
			a, b = radius*cos, radius*sin
		} else {
			a, b = c.Uniform*(2*a-1), c.Uniform*(2*b-1)
		}
		if row[i] = float32(a); i+1 < len(row) {
			row[i+1] = float32(b)
		}
	}
}
