package client

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	"github.com/tutti/tutti/internal/kv/codec"
	"github.com/tutti/tutti/internal/kv/optimizer"
	"github.com/tutti/tutti/internal/kv/protocol"
)

// A Mode says when a worker's push takes effect.
type Mode uint8

// The modes.
const (
	Sync Mode = iota
	Async
	Geo
)

// ModeNames has the name of each Mode.
var ModeNames = []string{Sync: "sync", Async: "async", Geo: "geo"}

// defaultGeoSteps cost under half a point of accuracy on Fashion-MNIST, with four workers.
const defaultGeoSteps = 8

// Config is kvstore.Config, which says what its fields mean.
type Config struct {
	Mode            Mode
	Optimizer       optimizer.Optimizer
	Staleness       int
	GeoSteps        int
	Compression     codec.Kind
	Threshold       float64
	Checkpoints     string
	CheckpointEvery int
	Servers         []string
	Token           string
	Replicas        int
}

// SplitServers reads a list of addresses with commas or white space between them. The result is not nil.
func SplitServers(list string) []string {
	return strings.Fields(strings.ReplaceAll(list, ",", " "))
}

// complete fills in the defaults, and returns what is wrong with c.
func (c *Config) complete() (err error) {
	if c.Servers == nil {
		c.Servers = SplitServers(os.Getenv("TUTTI_SERVERS"))
		if err := protocol.CheckServers(c.Servers); err != nil {
			return fmt.Errorf("TUTTI_SERVERS: %w", err)
		}
	}
	if text := strings.TrimSpace(os.Getenv("TUTTI_REPLICAS")); c.Replicas == 0 && text != "" {
		if text != "1" && text != "2" {
			return fmt.Errorf("TUTTI_REPLICAS is %.40q, and must be 1 or 2", text)
		}
		c.Replicas = min(int(text[0]-'0'), len(c.Servers))
	}
	c.Replicas = cmp.Or(c.Replicas, 1)
	if c.Mode == Geo {
		c.GeoSteps = cmp.Or(c.GeoSteps, defaultGeoSteps)
	}
	if c.Checkpoints != "" {
		c.Checkpoints, err = filepath.Abs(c.Checkpoints)
	}
	return cmp.Or(err, protocol.CheckServers(c.Servers), c.Optimizer.Check(), c.check())
}

func (c *Config) check() error {
	switch {
	case c.Mode > Geo:
		return fmt.Errorf("there is no mode %d; choose from Sync, Async and Geo", c.Mode)
	case c.Mode != Sync && len(c.Servers) == 0:
		return fmt.Errorf("the mode %s needs servers; start the job with tutti run --servers 1, or name them in TUTTI_SERVERS", ModeNames[c.Mode])
	case min(c.Staleness, c.GeoSteps, c.CheckpointEvery) < 0:
		return errors.New("none of Staleness, GeoSteps and CheckpointEvery can be negative")
	case c.Replicas != 1 && (c.Replicas != 2 || len(c.Servers) < 2):
		return fmt.Errorf("the number of Replicas is %d, and must be 1 or, with two or more servers, 2", c.Replicas)
	case c.Staleness > 0 && c.Mode != Async:
		return errors.New("a bound on Staleness is for the mode async")
	case c.GeoSteps > 0 && c.Mode != Geo:
		return errors.New("a number of GeoSteps is for the mode geo")
	case int(c.Compression) >= len(codec.Names):
		return fmt.Errorf("there is no compression %d; choose from %s", c.Compression, strings.Join(codec.Names, ", "))
	case c.Threshold != 0 && c.Compression != codec.TwoBit:
		return errors.New("a Threshold is for 2-bit compression")
	case c.Threshold != 0 && !(float32(c.Threshold) > 0 && c.Threshold < math.MaxFloat32):
		return fmt.Errorf("the Threshold is %v, and must be a positive float32", c.Threshold)
	case c.CheckpointEvery > 0 && c.Checkpoints == "":
		return errNoFolder
	}
	return nil
}

var errNoFolder = errors.New("there is nowhere to keep a checkpoint; name a folder in Checkpoints")

func (c *Config) codec() codec.Codec {
	return codec.Codec{Kind: c.Compression, Threshold: float32(c.Threshold)}
}

// String has all that the workers must agree on. They may know the servers by different addresses.
func (c *Config) String() string {
	return fmt.Sprintf("{mode %s, %d servers, %d replicas, optimizer %v, staleness %d, geo steps %d, compression %s %v, checkpoints %q every %d}",
		ModeNames[c.Mode], len(c.Servers), c.Replicas, c.Optimizer, c.Staleness, c.GeoSteps, codec.Names[c.Compression], c.Threshold,
		c.Checkpoints, c.CheckpointEvery)
}
